"""What Lifeline's processes share: their messages, the table, and the code that control and workers use."""

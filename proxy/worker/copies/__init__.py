"""What a worker knows of control's decisions, and how it tells control what it sees."""

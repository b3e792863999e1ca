"""The top process, the launcher that forks control and workers, and the keeper of an engine's processes."""

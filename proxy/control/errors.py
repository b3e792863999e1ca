"""What ends a start of Lifeline, other than its settings."""


class StartupError(Exception):
    """Lifeline cannot begin. The message is for the user."""

"""Keeps the list of backends, and each one's state."""

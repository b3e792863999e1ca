"""Logs and counts what became of each request."""

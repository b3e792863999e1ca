"""Decisions. Each is a function of a snapshot and a time, and does no I/O."""

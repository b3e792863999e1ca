"""Chooses the backend for each attempt, and makes a request wait while there is none."""

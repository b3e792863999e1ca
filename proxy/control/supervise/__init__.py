"""Starts, stops and restarts engines, and follows their logs."""

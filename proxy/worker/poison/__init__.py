"""Finds the request that kills engines, and refuses it."""

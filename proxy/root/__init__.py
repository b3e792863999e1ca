"""Starts Lifeline, and holds each engine's process tree."""

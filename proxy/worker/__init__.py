"""The request path. Begin with handler.py."""

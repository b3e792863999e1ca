"""Which backends may take a request."""

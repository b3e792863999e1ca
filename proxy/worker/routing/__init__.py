"""Which backends may take a request, and which of them should."""

"""Records each death, with its cause and the requests that met it."""

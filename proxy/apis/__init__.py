"""The formats that clients speak. Nothing here does I/O."""

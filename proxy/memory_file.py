"""Files that exist only in memory, and so need no writable directory."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create_memory_file(name: str) -> int:
    """Returns its descriptor. Raises OSError. Conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor

"""Values that one control process leaves for the next. The top process holds each as a file in memory.

They end with Lifeline. `decisions.py` writes to disk what outlasts it.
"""

import os
from contextlib import suppress
from typing import TypeVar

import msgspec

from proxy.memory_file import create_memory_file
from proxy.runtime.descriptor_store import DescriptorStore

Value = TypeVar("Value")


def save(store: DescriptorStore, name: str, value: object) -> None:
    """A new file each time, so a process that dies half-way leaves the last one whole.

    Out of descriptors it saves nothing, which must not keep control from its work.
    """
    with suppress(OSError), os.fdopen(create_memory_file(name), "wb") as file:
        file.write(msgspec.msgpack.encode(value))
        file.flush()
        store.keep(name, file.fileno())


def load(store: DescriptorStore, name: str, kind: type[Value]) -> Value | None:
    """Raises msgspec.DecodeError."""
    if (descriptor := store.take(name)) is None:
        return None
    with os.fdopen(descriptor, "rb") as file:
        file.seek(0)
        return msgspec.msgpack.decode(file.read(), type=kind)

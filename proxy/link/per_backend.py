"""State that is kept for each backend, and goes when the backend does."""

from collections.abc import Callable
from typing import Generic, TypeVar

from proxy.link.backend import Backend

Value = TypeVar("Value")


class PerBackend(Generic[Value]):
    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make

    def __getitem__(self, backend: Backend) -> Value:
        try:
            value: Value = backend.attachments[self]
        except KeyError:
            value = backend.attachments[self] = self._make()
        return value

    def pop(self, backend: Backend) -> Value | None:
        value: Value | None = backend.attachments.pop(self, None)
        return value

    def __setitem__(self, backend: Backend, value: Value) -> None:
        backend.attachments[self] = value

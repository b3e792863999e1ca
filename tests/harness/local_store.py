"""A store of descriptors that ends with the process that uses it."""

import os


class LocalStore:
    def __init__(self) -> None:
        self.descriptors: dict[str, int] = {}

    def keep(self, name: str, descriptor: int) -> None:
        self.forget(name)
        self.descriptors[name] = os.dup(descriptor)

    def take(self, name: str) -> int | None:
        return os.dup(self.descriptors[name]) if name in self.descriptors else None

    def forget(self, name: str) -> None:
        if name in self.descriptors:
            os.close(self.descriptors.pop(name))

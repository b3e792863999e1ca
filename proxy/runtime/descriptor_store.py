"""Descriptors that outlast the process that opened them. The top process holds a copy of each, by name."""

from typing import Protocol


class DescriptorStore(Protocol):
    def keep(self, name: str, descriptor: int) -> None:
        """It replaces any of that name. The caller still owns its own copy."""

    def take(self, name: str) -> int | None:
        """One that an earlier process left. The caller owns this copy, and the store still has its own."""

    def forget(self, name: str) -> None:
        """Safe to repeat."""

"""One descriptor's place in the store, which keeps it open between two control processes."""

import secrets

from proxy.runtime.descriptor_store import DescriptorStore


class StoredCopy:
    def __init__(self, store: DescriptorStore | None, kind: str) -> None:
        """Without a store, nothing outlasts this process."""
        self.name: str | None = None
        self._store = store
        self._kind = kind

    def keep(self, descriptor: int) -> None:
        self.forget()
        if self._store is not None:
            # Never used twice, so that an outdated record cannot name another run's descriptor.
            name = f"{self._kind}-{secrets.token_hex(8)}"
            self._store.keep(name, descriptor)
            self.name = name

    def take(self, name: str | None) -> int | None:
        descriptor = self._store.take(name) if self._store is not None and name else None
        self.name = None if descriptor is None else name
        return descriptor

    def forget(self) -> None:
        if self._store is not None and self.name:
            self._store.forget(self.name)
        self.name = None

"""Events kept back from the client."""

import zlib

# An event is some 250 bytes of envelope around a token, so a long tool call shrinks about twentyfold.
_BLOCK = 16 * 1024


class WithheldEvents:
    def __init__(self) -> None:
        self.size = 0  # As they will be sent.
        self._packed = 0
        self._blocks: list[bytes] = []
        self._recent = bytearray()

    @property
    def memory(self) -> int:
        return self._packed + len(self._recent)

    def add(self, event: bytes) -> None:
        self.size += len(event)
        self._recent += event
        if len(self._recent) > _BLOCK:
            self._blocks.append(zlib.compress(self._recent, 1))
            self._packed += len(self._blocks[-1])
            self._recent = bytearray()

    def drain(self) -> bytes:
        if not self.size:
            return b""
        events = b"".join([*map(zlib.decompress, self._blocks), self._recent])
        self.size = self._packed = 0
        self._blocks, self._recent = [], bytearray()
        return events

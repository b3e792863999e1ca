"""What a client has been sent, as channels of bytes, and a leg's place in them."""

from collections.abc import Hashable

# The first item names the choice, the rest a channel of it: its content, one call's arguments, its ids.
Key = tuple[Hashable, ...]
Transcript = dict[Key, bytearray]
_CHANNEL_COST = 200  # Bytes.


class MismatchError(Exception):
    """A leg does not fit what the client has. The message is Lifeline's own text."""

    def __init__(self, detail: str, *, engine_refused: bool = False) -> None:
        super().__init__(detail)
        self.engine_refused = engine_refused  # Another engine might do better with the same method.


class Cursor:
    """Compares a leg's output with the transcript until it has caught up, and stages what is new."""

    def __init__(self, transcript: Transcript, behind: dict[Key, int], *, ordered: bool) -> None:
        self.added = 0
        self._transcript = transcript
        self._behind = {key: size for key, size in behind.items() if size}
        self._ordered = ordered
        self._staged: Transcript = {}

    @property
    def is_behind(self) -> bool:
        return bool(self._behind)

    def has(self, key: Key) -> bool:
        return key in self._transcript or key in self._staged

    def advance(self, key: Key, data: bytes) -> bytes:
        """Returns the part of `data` that the client does not have."""
        if self._behind:
            data = self._catch_up(key, data)
        if data:
            self.added += len(data)
            if key in self._staged:
                self._staged[key] += data
            else:
                self._staged[key] = bytearray(data)
        return data

    def staged(self) -> Transcript:
        return self._staged

    def commit(self) -> None:
        for key, data in self._staged.items():
            if key in self._transcript:
                self._transcript[key] += data
            else:
                self._transcript[key] = data
                self.added += _CHANNEL_COST + len(repr(key))  # An engine chooses the names.
        self._staged.clear()

    def _catch_up(self, key: Key, data: bytes) -> bytes:
        if behind := self._behind.get(key):
            channel = self._transcript[key]
            start, shared = len(channel) - behind, min(behind, len(data))
            if channel[start : start + shared] != data[:shared]:
                raise MismatchError("the new answer differs from what the client has")
            data = data[shared:]
            if shared == behind:
                del self._behind[key]
            else:
                self._behind[key] -= shared
        if data and self._ordered and any(other[0] == key[0] for other in self._behind):
            raise MismatchError("the new answer leaves out part of what the client has")
        return data


def whole(transcript: Transcript) -> dict[Key, int]:
    """How far behind a leg is that starts from the beginning."""
    return {key: len(channel) for key, channel in transcript.items()}

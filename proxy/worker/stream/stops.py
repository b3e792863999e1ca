"""Finds a stop string that begins before a cut. The engine searches only its own output."""

from collections.abc import Sequence

from proxy.apis.parsed_request import ParsedRequest


def open_stop(text: str, stops: Sequence[str]) -> int:
    """The length of the longest end of `text` that begins a stop string."""
    longest = 0
    for stop in stops:
        start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
        while 0 <= start < len(text) - longest and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class StopScanner:
    def __init__(self, request: ParsedRequest, delivered: str, pending: str, *, sees_all_stops: bool) -> None:
        self.found: str | None = None
        self.sees_all_stops = sees_all_stops  # The engine is told to leave them in.
        self._stops, self._keeps_stop, self._min_tokens = (
            request.stops,
            request.keeps_stop,
            request.min_tokens,
        )
        delivered = delivered[-max(map(len, request.stops)) :]
        self._window = delivered + pending
        self._sent = len(delivered)  # How much of the window the client has.

    @property
    def is_inside_a_stop(self) -> bool:
        return open_stop(self._window, self._stops) > 0

    def feed(self, text: str, tokens: int) -> str:
        """Returns what may be sent. `tokens` is the count of the whole answer so far."""
        armed = not self._min_tokens or tokens > self._min_tokens
        known, window = len(self._window), self._window + text
        hits = [
            (start + len(stop), order, start)
            for order, stop in enumerate(self._stops if armed else ())
            if (start := window.find(stop, max(known - len(stop) + 1, 0))) >= 0
        ]
        if hits:
            end, order, start = min(hits)
            self.found, self._window = self._stops[order], ""
            return window[self._sent : end if self._keeps_stop else start]
        unsure = open_stop(window, self._stops)
        safe = max(len(window) - (0 if self._keeps_stop else unsure), self._sent)
        ready, dropped = window[self._sent : safe], len(window) - unsure
        self._window, self._sent = window[dropped:], safe - dropped
        return ready

    def flush(self) -> str:
        rest, self._sent = self._window[self._sent :], len(self._window)
        return rest

"""Finds a stop string that begins before a cut. The engine searches only its own output."""


def open_stop(text: str, stops: list[str]) -> int:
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
    def __init__(self, stops: list[str], delivered: str, pending: str, *, keeps_stop: bool) -> None:
        self.found: str | None = None
        self._stops = stops
        self._keeps_stop = keeps_stop
        delivered = delivered[-max(map(len, stops)) :]
        self._window = delivered + pending
        self._sent = len(delivered)  # How much of the window the client has.

    @property
    def is_inside_a_stop(self) -> bool:
        return open_stop(self._window, self._stops) > 0

    def feed(self, text: str, *, armed: bool) -> str:
        """Returns what may be sent. `armed` is false until `min_tokens` is reached."""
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

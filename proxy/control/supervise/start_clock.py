"""Times one engine's starts, so that clients and operators can be told when it will serve."""

from time import monotonic

from proxy.link.backend import Backend


class StartClock:
    def __init__(self, backend: Backend) -> None:
        self.began_at: float | None = None  # Of a start that Lifeline made and that has yet to serve.
        self._backend = backend
        self._usual: float | None = None

    def begin(self) -> None:
        self.began_at = monotonic()
        self.expect_start_in(0)

    def stop(self, *, is_measure: bool) -> None:
        if self.began_at is not None and is_measure:
            self._usual = monotonic() - self.began_at
        self.began_at = None

    def expect_start_in(self, delay: float) -> None:
        self._backend.expected_at = None if self._usual is None else monotonic() + delay + self._usual

    def expect_length(self, seconds: float) -> None:
        """What other starts say of the one under way."""
        if self.began_at is not None:
            self._usual, self._backend.expected_at = seconds, self.began_at + seconds

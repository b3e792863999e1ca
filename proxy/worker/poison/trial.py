"""A suspect's next attempt. An engine that survives it clears the suspect."""

from time import monotonic

from proxy.link.backend import Backend
from proxy.policy.health import Liveness
from proxy.policy.poison import LOG_LAG, Manner, Strike, Suspect, Verdict
from proxy.worker.call import Call
from proxy.worker.poison.suspects import Suspects

HANG_PROOF_WAIT = 5.0


class Trial:
    def __init__(
        self, call: Call, suspect: Suspect[Backend], strike: Strike[Backend], suspects: Suspects
    ) -> None:
        self.strike = strike  # The one that it answers for.
        self.has_passed = False
        self.engine_was_broken = False  # Already, so that a failure there says nothing of the request.
        self._call = call
        self._suspect = suspect
        self._suspects = suspects

    async def begin(self, backend: Backend) -> bool:
        """Whether the suspect may go to this backend now. Either way, the caller must `end` it."""
        call = self._call
        if not await self._suspects.go_to(self._suspect, backend, call):
            return False
        now, is_hang = monotonic(), self.strike.manner is Manner.HUNG
        since, asked_at = now if is_hang else now - LOG_LAG, backend.evidence.canary_pending_since or now
        timeout = HANG_PROOF_WAIT if is_hang else asked_at + LOG_LAG - now
        await backend.changed.until(lambda: backend.liveness_since(since), timeout)
        found = backend.liveness_since(since)
        self.engine_was_broken = found is Liveness.FAILING or (is_hang and found is None)
        return backend in call.fit_backends()

    def note_sent(self) -> None:
        self._suspects.note_sent(self._suspect, is_stream=self._call.request.intent.stream)

    def note_progress(self, events: float) -> None:
        """A whole answer is an infinite number of events."""
        if not self.has_passed and events >= self._suspect.events_to_pass:
            self.has_passed = True
            went_untried = self._suspect.verdict is Verdict.UNTRIED
            self._suspects.close(self._suspect, Verdict.UNTRIED if went_untried else Verdict.CLEARED)

    def end(self, backend: Backend) -> None:
        self._suspects.leave(self._suspect, backend)

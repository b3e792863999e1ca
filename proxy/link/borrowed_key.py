"""A client's key, for the canaries of an engine that refuses Lifeline's own."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from proxy.link.lease import Lease
from proxy.policy.evidence import NEVER


@dataclass(slots=True)
class BorrowedKey:
    """It is kept from when a request waits in the engine until the engine next makes progress."""

    authorization: str | None = field(default=None, repr=False)
    _needed_at: float = NEVER

    def review(self, leases: Iterable[Lease], progress_at: float, now: float) -> None:
        waiting = (lease for lease in leases if lease.is_waiting and lease.authorization)
        # A wrong key is refused at once, so the request that has waited longest has a good one.
        if oldest := min(waiting, key=lambda lease: lease.began_at, default=None):
            self.authorization, self._needed_at = oldest.authorization, now
        elif progress_at > self._needed_at:
            self.authorization = None

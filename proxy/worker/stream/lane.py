"""The path of nearly every token: one HTTP chunk from the engine becomes one to the client, in one call."""

import re
from functools import lru_cache
from time import monotonic

from proxy.policy.evidence import Evidence
from proxy.worker.downstream import Downstream
from proxy.worker.stream.token_run import TokenRun


class Lane:
    """It does the work of the parser, `Attempt.on_body` and `Downstream.send`, since each call costs."""

    __slots__ = ("_channel", "_client", "_evidence", "_match", "_run", "carried")

    def __init__(self, run: TokenRun, client: Downstream, evidence: Evidence) -> None:
        self.carried = 0
        self._run = run
        self._match = _chunk_pattern(len(run.head), run.rest).fullmatch
        self._client = client
        self._channel = client.channel
        self._evidence = evidence

    def carry(self, chunk: bytes) -> bool:
        """False if it has done nothing: this is not one token of the run, or the client cannot take it."""
        found, transport, run = self._match(chunk), self._channel.transport, self._run
        if found is None or transport is None or self._channel.writing_paused or transport.is_closing():
            return False
        size, head, text, ids = found.groups()
        if head != run.head or int(size, 16) != len(chunk) - len(size) - 4 or not run.keep(text, ids):
            return False
        if (tail := run.sent_tail) is not None:
            chunk = b"%x\r\n%s%s%s\r\n" % (len(head) + len(text) + len(tail), head, text, tail)
        transport.write(chunk)
        run.sent_at = self._client.wrote_at = self._evidence.progress_at = monotonic()
        self.carried += 1
        return True


@lru_cache(maxsize=64)
def _chunk_pattern(head_length: int, rest: re.Pattern[bytes]) -> re.Pattern[bytes]:
    """The head holds the stream's id. With it in the pattern, each stream would have to compile its own."""
    return re.compile(rb"([0-9a-f]{1,4}+)\r\n((?s:.{%d}))%s\r\n" % (head_length, rest.pattern))

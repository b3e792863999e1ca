"""Counts one leg's tokens, from ids or running usage. Events are no measure: one can hold many tokens."""

from typing import Any

from proxy.apis.codec import Document


class Tally:
    def __init__(self) -> None:
        self._ids: int | None = 0  # None once output has come without its ids.
        self._latest: int | None = None
        self._sum = 0
        self._is_cumulative = True
        self._reports = 0

    @property
    def count(self) -> int | None:
        if self._latest is None:
            return self._ids
        return self._latest if self._is_cumulative else self._sum

    @property
    def has_all_ids(self) -> bool:
        # Before 0.13, a token that a parser swallows loses its id.
        return self._ids is not None and self._ids == self.count

    @property
    def has_only_a_total(self) -> bool:
        """Some servers know no running usage, and put the total into the last chunk with text."""
        return self._reports == 1 and (self._latest or 0) > 1

    def observe(self, choice: Document, usage: Any, *, is_output: bool) -> None:
        ids = choice.get("token_ids")
        if ids is None and is_output:
            self._ids = None
        elif ids and self._ids is not None:
            self._ids += len(ids)
        self._reports += bool(usage)
        if usage and (tokens := usage.get("completion_tokens")):
            # Chat in 0.6.2 reports each chunk's own tokens. A running total would have grown.
            if self._latest is not None and tokens <= self._latest and not choice.get("finish_reason"):
                self._is_cumulative = False
            self._latest, self._sum = tokens, self._sum + tokens

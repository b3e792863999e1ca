"""The fields that Lifeline adds to a request, and the removal of their traces from the answer."""

import re
from dataclasses import dataclass
from typing import Any

from proxy.apis.client_json import write_value
from proxy.apis.codec import Document
from proxy.engine.features import RUNNING_USAGE, Features
from proxy.worker.stream.ask import Api, Ask

_PROMPT_IDS = re.compile(rb'"prompt_token_ids":(?=\[\d)')


@dataclass(frozen=True, slots=True)
class Extras:
    ids: bool = False
    running_usage: bool = False
    final_usage: bool = False
    usage_is_null: bool = False  # In a plain stream the key is there, and null.
    fingerprint: str | None = None  # Asking for usage moves it from the finish to the usage chunk.

    @classmethod
    def choose(cls, ask: Ask, engine: Features) -> "Extras":
        if not ask.can_be_continued:
            return cls()
        params, is_chat = ask.params, ask.api is Api.CHAT
        # With ids, completions leave the echoed prompt out.
        has_ids = engine.returns_ids and (is_chat or not params.echo)
        adds_ids = has_ids and not params.return_token_ids
        # Ids alone give the count, except in chat before 0.13.
        if not engine.counts or (has_ids and (engine.chat_takes_ids or not is_chat)):
            return cls(adds_ids)
        options = params.stream_options
        final, running = (
            (options.include_usage, options.continuous_usage_stats) if options else (False, False)
        )
        if engine.strict:  # There, both are on unless they are turned off.
            final, running = final is not False, running is not False
        usage_is_null = not (is_chat or engine.fingerprint) or (engine.strict and bool(final))
        return cls(
            ids=adds_ids,
            running_usage=not (final and running),
            final_usage=not final,
            usage_is_null=usage_is_null,
            fingerprint=engine.fingerprint,
        )

    def __bool__(self) -> bool:
        return self.ids or self.running_usage

    def fields(self, ask: Ask) -> dict[str, Any]:
        fields: dict[str, Any] = {"return_token_ids": True} if self.ids else {}
        if self.running_usage:
            fields["stream_options"] = write_value((ask.read("stream_options") or {}) | RUNNING_USAGE)
        return fields

    def erase(self, chunk: Document, *, is_only_usage: bool) -> bool:
        """Whether a plain stream would hold this chunk at all."""
        choices = chunk["choices"]
        if not choices:
            return not self.final_usage
        choice = choices[0]
        is_wanted = is_only_usage and not self.final_usage and choice.get("finish_reason")
        if self.running_usage and not is_wanted:
            chunk["usage"] = None
            if not self.usage_is_null:
                del chunk["usage"]
        if self.final_usage and self.fingerprint and choice.get("finish_reason"):
            chunk["system_fingerprint"] = self.fingerprint
        if not self.ids:
            return True
        if "token_ids" in choice:
            choice["token_ids"] = None
        hide_prompt_ids(chunk, choice)
        return choice.get("delta") != {} or bool(choice.get("finish_reason") or choice.get("logprobs"))


def prompt_ids_in(chunk: Document, choice: Document) -> list[int] | None:
    ids: list[int] | None = chunk.get("prompt_token_ids") or choice.get("prompt_token_ids")
    return ids


def lift_prompt_ids(events: bytes) -> tuple[bytes, bytes | None]:
    """The events without the prompt's ids, and those ids unparsed: there can be millions."""
    found = _PROMPT_IDS.search(events)
    end = events.find(b"]", found.end()) + 1 if found else 0
    if not (found and end) or events.find(b"\n", found.end(), end) >= 0:
        return events, None
    return events[: found.end()] + b"null" + events[end:], events[found.end() : end]


def hide_prompt_ids(chunk: Document, choice: Document) -> None:
    if "prompt_token_ids" in chunk:
        chunk["prompt_token_ids"] = None
    if "prompt_token_ids" in choice:
        choice["prompt_token_ids"] = None

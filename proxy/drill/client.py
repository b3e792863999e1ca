"""Asks one question as a client would, never twice, and judges the answer."""

import asyncio
import enum
import time
from dataclasses import dataclass

import aiohttp
import msgspec

from proxy.drill.apis import api_at
from proxy.drill.readers import Json, Reader, Reading

# A token can end one field and begin the next, and text that was sampled may be counted anew as fewer tokens.
_SPARE_EVENTS = 2


class Verdict(enum.StrEnum):
    WHOLE = enum.auto()
    FAILED = enum.auto()  # The client could tell.
    DAMAGED = enum.auto()  # It looked like an answer, and was not the right one.


@dataclass
class Answer(Reading):
    """What has come of a request so far."""

    body: Json
    client: int = 0
    backend: str | None = None
    request_id: str | None = None
    failure: str | None = None
    is_stuck: bool = False
    is_cut: bool = False  # Its connection broke, which no client takes for an end.
    port: int = 0  # At the client's end of its connection.
    seconds: float | None = None  # Set at its end.

    @property
    def is_sampled(self) -> bool:
        return bool(self.body.get("temperature"))

    async def fetch(self, http: aiohttp.ClientSession, url: str, timeout: float) -> "Answer":
        began = self.last_text_at = time.monotonic()
        reader = api_at(url).reader(self)
        try:
            async with asyncio.timeout(timeout), http.post(url, json=self.body) as response:
                self.backend = response.headers.get("x-lifeline-backend")
                self.request_id = response.headers.get("x-request-id")
                if response.status != 200:
                    self.failure = f"HTTP {response.status}: {_describe_error(await response.read())}"
                elif self.body.get("stream"):
                    await self._read_stream(response, reader)
                elif (document := self._unless_error(await response.read())) is not None:
                    reader.whole(document)
        except TimeoutError:
            self.failure, self.is_stuck = f"no end after {timeout:.0f} s", True
        except aiohttp.ClientError as error:
            self.failure = f"the connection broke ({type(error).__name__})"
            self.is_cut = not isinstance(error, aiohttp.ClientConnectorError)
        except (ValueError, LookupError, TypeError, AttributeError):
            self.failure = "the answer was malformed"
        self.seconds = time.monotonic() - began
        return self

    def judge(
        self, unbroken: "Answer", *, compare_text: bool = True, may_end_before: int | None = None
    ) -> tuple[Verdict, str]:
        """`may_end_before` is the limit that was asked, if other words could give another length."""
        if self.failure:
            return Verdict.FAILED, self.failure
        damage = self._damage_to_form(unbroken) or self._damage_to_length(
            unbroken, None if compare_text else may_end_before
        )
        if not damage and compare_text and self.text != unbroken.text:
            damage = _describe_difference(self.text, unbroken.text)
        return (Verdict.DAMAGED, damage) if damage else (Verdict.WHOLE, "")

    def _damage_to_form(self, unbroken: "Answer") -> str | None:
        if len(self.identities) != 1:
            return "its id changed"
        if self.prompt_tokens != unbroken.prompt_tokens:
            return f"it counts {self.prompt_tokens} tokens of prompt, not {unbroken.prompt_tokens}"
        # What the engine gets wrong by itself is no damage from a fault.
        return next((flaw for flaw in self.flaws if flaw not in unbroken.flaws), None)

    def _damage_to_length(self, unbroken: "Answer", limit: int | None) -> str | None:
        finishes, tokens = unbroken.finishes, unbroken.tokens
        if limit and self.finishes == ["stop"]:
            finishes, tokens = self.finishes, min(self.tokens or 1, limit)
        elif limit and finishes != ["length"]:
            finishes, tokens = ["length"], limit
        if self.finishes != finishes:
            return f"it finished with {self.finishes}, not {finishes}"
        if self.tokens != tokens:
            return f"it counts {self.tokens} tokens, not {tokens}"
        if tokens is not None and self.events > tokens + _SPARE_EVENTS:
            return f"it has more pieces of text than its {tokens} tokens, so some of it came twice"
        return None

    async def _read_stream(self, response: aiohttp.ClientResponse, reader: Reader) -> None:
        name = None
        async for line in response.content:
            key, _, value = line.strip().partition(b":")
            if key == b"event":
                name = value.strip().decode()
            elif key == b"data":
                if self.has_ended:
                    raise ValueError("an event after the end")
                if value.strip() == b"[DONE]":
                    reader.done()
                elif (event := self._unless_error(value)) is not None:
                    reader.event(name, event)
                name = None
        if not (self.has_ended or self.failure):
            self.failure = "the stream was cut"

    def _unless_error(self, data: bytes) -> Json | None:
        document: Json = msgspec.json.decode(data)
        if document.get("error") or document.get("type") in ("error", "response.failed"):
            self.failure = _describe_error(data)
            return None
        return document


def _describe_error(data: bytes) -> str:
    try:
        document = msgspec.json.decode(data)
        error = document.get("error", document)
        return f"{error.get('code') or error['type']}: {error['message']}"[:300]
    except (ValueError, LookupError, TypeError, AttributeError):
        return data[:300].decode(errors="replace")


def _describe_difference(got: str, wanted: str) -> str:
    differences = (index for index, pair in enumerate(zip(got, wanted, strict=False)) if pair[0] != pair[1])
    at = next(differences, min(len(got), len(wanted)))
    return f"from character {at} it reads {got[at : at + 30]!r}, not {wanted[at : at + 30]!r}"

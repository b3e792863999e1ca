"""Asks one question as a client would, never twice. It shares no parsing with the relay that it checks."""

import asyncio
import enum
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

Json = dict[str, Any]
_TEXT_FIELDS = ("reasoning", "reasoning_content", "content")


class Verdict(enum.StrEnum):
    WHOLE = enum.auto()
    FAILED = enum.auto()  # The client could tell.
    DAMAGED = enum.auto()  # It looked like an answer, and was not the right one.


@dataclass
class Answer:
    """What has come of a request so far."""

    body: Json
    backend: str | None = None
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    tokens: int | None = None
    finishes: list[str] = field(default_factory=list)
    identities: set[str] = field(default_factory=set)
    events: int = 0  # Those with text.
    failure: str | None = None
    is_stuck: bool = False
    is_cut: bool = False  # Its connection broke, which no client takes for an end.
    port: int = 0  # At the client's end of its connection.
    seconds: float | None = None  # Set at its end.
    longest_gap: float = 0  # Of a stream, the wait for its first text included.
    _last_text_at: float = field(default_factory=time.monotonic)

    async def fetch(self, http: aiohttp.ClientSession, url: str, timeout: float) -> "Answer":
        began = self._last_text_at = time.monotonic()
        try:
            async with asyncio.timeout(timeout), http.post(url, json=self.body) as response:
                self.backend = response.headers.get("x-lifeline-backend")
                if response.status != 200:
                    self.failure = f"HTTP {response.status}: {_describe_error(await response.read())}"
                elif self.body.get("stream"):
                    await self._read_stream(response)
                else:
                    self._take(await response.read())
        except TimeoutError:
            self.failure, self.is_stuck = f"no end after {timeout:.0f} s", True
        except aiohttp.ClientError as error:
            self.failure = f"the connection broke ({type(error).__name__})"
            self.is_cut = not isinstance(error, aiohttp.ClientConnectorError)
        except (ValueError, LookupError, TypeError, AttributeError):
            self.failure = "the answer was malformed"
        self.seconds = time.monotonic() - began
        return self

    def judge(self, unbroken: "Answer", *, compare_text: bool = True) -> tuple[Verdict, str]:
        if self.failure:
            return Verdict.FAILED, self.failure
        if len(self.identities) != 1:
            return Verdict.DAMAGED, "its id changed"
        if self.finishes != unbroken.finishes:
            return Verdict.DAMAGED, f"it finished with {self.finishes}, not {unbroken.finishes}"
        if self.tokens != unbroken.tokens:
            return Verdict.DAMAGED, f"it counts {self.tokens} tokens, not {unbroken.tokens}"
        if compare_text and self.text != unbroken.text:
            return Verdict.DAMAGED, _describe_difference(self.text, unbroken.text)
        return Verdict.WHOLE, ""

    async def _read_stream(self, response: aiohttp.ClientResponse) -> None:
        has_ended = False
        async for line in response.content:
            if not line.startswith(b"data:"):
                continue
            if has_ended:
                raise ValueError("an event after the end")
            has_ended = line[5:].strip() == b"[DONE]"
            if not has_ended:
                self._take(line[5:])
        if not (has_ended or self.failure):
            self.failure = "the stream was cut"

    def _take(self, data: bytes) -> None:
        document = msgspec.json.decode(data)
        if "error" in document:
            self.failure = _describe_error(data)
            return
        self.identities.add(document["id"])
        if usage := document.get("usage"):
            self.tokens = usage["completion_tokens"]
        for choice in document["choices"]:
            message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            self._add_text("".join(message.get(name) or "" for name in _TEXT_FIELDS))
            self.token_ids += choice.get("token_ids") or ()
            if reason := choice.get("finish_reason"):
                self.finishes.append(reason)

    def _add_text(self, text: str) -> None:
        self.text += text
        if text and self.body.get("stream"):
            now = time.monotonic()
            self.events += 1
            self.longest_gap, self._last_text_at = max(self.longest_gap, now - self._last_text_at), now


def _describe_error(data: bytes) -> str:
    try:
        document = msgspec.json.decode(data)
        error = document.get("error", document)
        return f"{error['code']}: {error['message']}"[:300]
    except (ValueError, LookupError, TypeError, AttributeError):
        return data[:300].decode(errors="replace")


def _describe_difference(got: str, wanted: str) -> str:
    differences = (index for index, pair in enumerate(zip(got, wanted, strict=False)) if pair[0] != pair[1])
    at = next(differences, min(len(got), len(wanted)))
    return f"from character {at} it reads {got[at : at + 30]!r}, not {wanted[at : at + 30]!r}"

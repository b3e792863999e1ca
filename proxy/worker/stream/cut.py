"""Finds where the generated ids may be cut, and how their text stands to what the client has. No I/O."""

import re
from collections.abc import Awaitable, Callable

from proxy.apis.events import REASONING, TEXT
from proxy.apis.parsed_request import ParsedRequest
from proxy.worker.stream.transcript import Cut, Transcript

# /detokenize shows what a stream leaves out: special tokens, and the tags that parsers consume.
_TAG = re.compile(r"<[^<>\n]{1,60}>|\[/?[A-Z_]{2,30}\]")
_LONGEST_TAG = 62
# A parser that starts afresh inside a tag would pass the rest of it on as text.
_MAY_OPEN_A_TAG = re.compile(r"[<\[{]")
_STRIDE = 256
MAX_REWIND = 48


async def find_cut(
    request: ParsedRequest, transcript: Transcript, detokenize: Callable[[list[int]], Awaitable[str]]
) -> tuple[Cut, str] | None:
    """The cut, and the whole text of the ids before it, tags included."""
    ids = transcript.ids()
    delivered = [text for text in (transcript.read(REASONING), transcript.read(TEXT)) if text]
    last = transcript.read(transcript.last_channel)
    if delivered and not last:  # A leg has ended with the reasoning, and left no text behind.
        return Cut(len(ids)), await detokenize(ids)
    is_parsed = request.offers_tools or REASONING in transcript.channels or not delivered
    lag = max(map(len, request.stops)) - 1 if request.text_lags else 0
    hides_a_tag = False
    for count in range(len(ids), max(len(ids) - MAX_REWIND, -1), -1):
        raw = await detokenize(ids[:count]) if count else ""
        # Ids that end inside a character make vLLM stream the whole prompt back.
        if raw.endswith("\ufffd"):
            continue
        found = _align(raw, delivered) if not delivered or delivered[-1] == last else None
        if found is None and not request.text_lags and raw.endswith(last[-64:]):
            found = "", ""
        if found is None:
            return None
        pending, overlap = found
        if is_parsed:
            must_rewind = _needs_its_parser(pending, request)
        else:
            # The engine keeps back exactly `lag` characters. Any more are special tokens, which it skips.
            hides_a_tag |= len(pending) > lag
            if hides_a_tag and len(plain := _TAG.sub("", pending)) == lag:
                pending = plain
            must_rewind = hides_a_tag and _TAG.search(pending) is not None
        if not must_rewind:
            return Cut(count, pending, len(overlap.encode())), raw
    return None


def shared_length(one: str, other: str) -> int:
    """Of the beginning that they have in common."""
    if one.startswith(other) or other.startswith(one):
        return min(len(one), len(other))
    return next(place for place, letter in enumerate(one) if letter != other[place])


def _needs_its_parser(pending: str, request: ParsedRequest) -> bool:
    """Only the parser knows what it would have made of this text, but a sampled answer may not repeat it."""
    return bool(
        _MAY_OPEN_A_TAG.search(pending) or (pending and request.is_deterministic and not request.text_lags)
    )


def _align(raw: str, delivered: list[str]) -> tuple[str, str] | None:
    """The end of `raw` that was not delivered, and the end of what was delivered that `raw` lacks."""
    at = 0
    for text in delivered:
        # Tags between two channels could otherwise be matched, letter by letter, against the second one.
        while (tag := _TAG.match(raw, at)) and not text.startswith(tag[0][: len(text)]):
            at = tag.end()
        done = 0
        while done < len(text):
            shared = shared_length(raw[at : at + _STRIDE], text[done : done + _STRIDE])
            at, done = at + shared, done + shared
            if shared == _STRIDE or done == len(text):
                continue
            if at == len(raw):
                return ("", text[done:]) if text is delivered[-1] else None
            if tag := _tag_around(raw, at, shared):
                at, done = tag.end(), done - (at - tag.start())
            elif raw[at].isspace():
                at += 1
            elif text[done].isspace():
                done += 1  # Some tokenizers drop a leading space, or one before punctuation.
            else:
                return None
    return raw[at:], ""


def _tag_around(raw: str, at: int, matched: int) -> re.Match[str] | None:
    """The tag that holds position `at`. It may have begun in the last `matched` characters."""
    for start in range(at, max(at - min(matched, _LONGEST_TAG), 0) - 1, -1):
        if (tag := _TAG.match(raw, start)) and tag.end() > at:
            return tag
    return None

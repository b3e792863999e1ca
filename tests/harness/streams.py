"""Reads a stream as a client would, into a form that can be compared with another's."""

import itertools
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

CHAT, COMPLETIONS, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)
_MADE_UP = re.compile(r'(?<=")(?:chatcmpl|chat|cmpl|resp|msg|rs|fc|call)[-_][\w-]{8,}(?=")')
_TIMES = re.compile(r'"(created_at|created|completed_at|signature)": ?("\w*"|\d+)')
_KEEP_ALIVE_KEYS = {"id", "object", "created", "model", "choices"}
_KEEP_ALIVE_CHOICES = [
    [{"index": 0, **nothing, "logprobs": None, "finish_reason": None}]
    for nothing in ({"delta": {"content": ""}}, {"text": ""})
]
_case_numbers = itertools.count()


@dataclass
class Heard:
    """What a client got. Two are equal if they say the same, however that was divided into events."""

    parts: dict = field(default_factory=lambda: defaultdict(str))
    logprobs: dict = field(default_factory=lambda: defaultdict(list))
    ids: dict = field(default_factory=lambda: defaultdict(list))
    prompt_ids: list = field(default_factory=list)
    usage: list = field(default_factory=list)
    structure: list = field(default_factory=list)
    ends: int = 0
    error: dict | None = None
    events: list = field(default_factory=list, compare=False, repr=False)
    case: str = field(default="", compare=False)

    @property
    def text(self):
        return self.parts.get((0, "content"), "")

    @property
    def calls(self):
        names = sorted(key for key in self.parts if key[-1] == "name")
        return [(self.parts[key], json.loads(self.parts[(*key[:-1], "arguments")])) for key in names]

    @property
    def tokens(self):
        [usage] = self.usage
        return usage["completion_tokens"]


async def hear(http, server, path, body, *, cuts=(), mode=None, on_event=None, headers=None):
    case = f"case-{next(_case_numbers)}"
    own = {"x-case": case, "x-cut": ",".join(map(str, cuts)), "authorization": "Bearer client-key"}
    headers = own | (headers or {})
    headers |= {"x-lifeline-resume": mode} if mode else {}
    events = []
    async with http.post(server.url + path, json=body | {"stream": True}, headers=headers) as response:
        if response.status != 200:
            return Heard(error=await response.json(content_type=None), case=case)
        async for line in response.content:
            if line.startswith(b"data:"):
                events.append(line[5:].strip().decode())
                if on_event:
                    await on_event(len(events))
    return understand(path, events, case)


def understand(path, events, case=""):
    heard = Heard(events=events, case=case)
    (_read_choices if path in (CHAT, COMPLETIONS) else _read_blocks)(heard)
    return heard


def _read_choices(heard):
    identities, models = set(), set()
    for event in heard.events:
        assert not heard.ends, f"an event after the end: {event}"
        if event == "[DONE]":
            heard.ends += 1
            continue
        chunk = json.loads(event)
        if "error" in chunk:
            heard.error = chunk["error"]
            continue
        identities.add((chunk["id"], chunk["object"], chunk["created"]))
        if chunk["choices"] in _KEEP_ALIVE_CHOICES and chunk.keys() == _KEEP_ALIVE_KEYS:
            assert not heard.usage, "a keep-alive after the usage"
            if not models:
                continue  # It has the name that was asked for, and an engine may answer under another.
        models.add(chunk["model"])
        if not chunk["choices"]:
            heard.usage.append(chunk["usage"])
        for holder in (chunk, *chunk["choices"]):
            heard.prompt_ids += holder.get("prompt_token_ids") or []
        for choice in chunk["choices"]:
            _read_choice(heard, choice["index"], choice)
    assert len(identities) <= 1, identities
    assert len(models) <= 1, models


def _read_choice(heard, index, choice):
    delta = dict(choice.get("delta", {"content": choice.get("text")}))
    for call in delta.pop("tool_calls", None) or ():
        heard.parts[index, call["index"], "ids"] += "x" * bool(call.get("id"))
        for name, text in call["function"].items():
            heard.parts[index, call["index"], name] += text or ""
    if choice.get("finish_reason"):
        delta["finish"] = f"{choice['finish_reason']} {choice.get('stop_reason')!r}"
    for name, text in delta.items():
        if text:
            heard.parts[index, name] += text
    for name, column in (choice.get("logprobs") or {}).items():
        heard.logprobs[index, name] += json.loads(json.dumps(column), parse_float=_Roughly)
    if choice.get("token_ids"):
        heard.ids[index] += choice["token_ids"]


class _Roughly(float):
    """A real engine's arithmetic differs a little between a prefill and a decoding step."""

    __hash__ = None

    def __eq__(self, other):
        return abs(self - other) < 5e-4


def _read_blocks(heard):
    names = {}  # Ids differ from run to run, but each must stand in the same places.
    for number, event in enumerate(heard.events):
        event = _MADE_UP.sub(lambda found: names.setdefault(found[0], f"id-{len(names)}"), event)
        document = json.loads(_TIMES.sub(r'"\1":0', event))
        assert document.pop("sequence_number", number) == number
        delta = document.get("delta")
        if isinstance(delta, dict):
            delta = delta.get("text") or delta.get("thinking") or delta.get("partial_json")
        if document["type"] == "ping" or document.get("delta") == "":
            continue
        if document["type"] == "error":
            heard.error = document["error"]
        elif delta:
            heard.parts[document.get("index", document.get("output_index")), document.get("item_id")] += delta
        else:
            heard.structure.append(document)
    _merge_openings(heard.structure)


def _merge_openings(structure):
    """Lifeline may open a response itself, and repeat that it is in progress. The engine's word is last."""
    kinds = [each["type"] for each in structure]
    repeats = len(list(itertools.takewhile("response.in_progress".__eq__, kinds[1:])))
    if kinds[:1] == ["response.created"]:
        assert len({each["response"]["id"] for each in structure if "response" in each}) == 1
        structure[:repeats] = [{"type": "response.created"}] * bool(repeats)

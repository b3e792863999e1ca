"""Writes the request that makes an engine go on where a stream was cut, by tokens or by text."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from proxy.apis.client_json import write_value
from proxy.apis.codec import Document
from proxy.engine.features import Features
from proxy.worker.stream import redress
from proxy.worker.stream.ask import Api, Ask
from proxy.worker.stream.joint import Joint
from proxy.worker.stream.record import CONTENT, REASONING, Record, pack_ids
from proxy.worker.stream.seam import Seam, find_seam
from proxy.worker.stream.stops import StopScanner
from proxy.worker.stream.transcript import MismatchError

COMPLETIONS_DEFAULT_MAX_TOKENS = 16
# Each has had its effect on the first leg, and would have it again.
_SPENT = dict.fromkeys(
    ("echo", "truncate_prompt_tokens", "prompt_logprobs", "return_prompt_text"), msgspec.UNSET
)
_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]

# Posts to the engine, and raises MismatchError if it refuses.
Consult = Callable[[str, Document], Awaitable[Document]]


@dataclass(frozen=True, slots=True)
class Continuation:
    changes: dict[str, Any]  # To the client's body.
    joint: Joint


class Continuer:
    def __init__(self, ask: Ask, record: Record, engine: Features, consult: Consult) -> None:
        self._ask = ask
        self._record = record
        self._engine = engine
        self._consult = consult

    async def by_tokens(self) -> Continuation:
        ask, record = self._ask, self._record
        found = await find_seam(ask, record, self._detokenize)
        if found is None:
            raise MismatchError("the ids do not spell the text that the client has", engine_refused=True)
        seam, spelled = found
        prompt = msgspec.json.decode(record.prompt_ids or b"[]", type=list[_Id]) + record.ids()[: seam.count]
        joint = Joint(ask, record, seam, expected_prompt=pack_ids(prompt))
        if ask.api is Api.CHAT and ask.has_media:
            changes = self._prefill(spelled)
        elif ask.api is Api.CHAT and self._engine.chat_takes_ids:
            changes = {"kv_transfer_params": {"prompt_token_ids": _encoded(prompt)}}
        else:
            changes = self._id_prompt(prompt, joint)
        return self._complete(changes, joint, len(prompt))

    async def by_text(self) -> Continuation:
        ask, record = self._ask, self._record
        seam = await self._seam_for_text()
        text = record.read(CONTENT) + seam.pending
        joint = Joint(ask, record, seam)
        length = None if record.prompt_tokens is None else record.prompt_tokens + (seam.count or 0)
        if ask.api is Api.CHAT and not self._engine.strict:
            # Some templates trim a message and some do not, so Lifeline does.
            joint.trimmed = text[len(text.rstrip()) :]
            return self._complete(self._prefill(text.rstrip()), joint, length)
        if ask.api is Api.CHAT:
            prompt = await self._render_chat() + await self._tokenize(text)
        elif isinstance(given := _only_prompt(ask), str):
            prompt = await self._tokenize(text if ask.params.echo else given + text, as_prompt=True)
        else:
            prompt = given + await self._tokenize(text)
        return self._complete(self._id_prompt(prompt, joint), joint, len(prompt))

    async def _seam_for_text(self) -> Seam:
        """Ids, where there are any, give back the text that a stop string made the engine keep."""
        ask, record = self._ask, self._record
        if record.has_all_ids and ask.text_lags:
            with suppress(MismatchError):
                found = await find_seam(ask, record, self._detokenize)
                if found and not found[0].overlap:
                    return found[0]
        if ask.shows_tokens and ask.text_lags:
            raise MismatchError("the client has tokens whose text is lost", engine_refused=True)
        return Seam(record.count, spells_text=not ask.text_lags)

    def _prefill(self, text: str) -> dict[str, Any]:
        messages = self._ask.read("messages")
        if not self._ask.params.continue_final_message:
            messages.append({"role": "assistant", "content": text})
        elif isinstance(content := messages[-1].get("content"), list):
            content[-1]["text"] = content[-1].get("text", "") + text
        else:
            messages[-1]["content"] = (content or "") + text
        return {
            "messages": write_value(messages),
            "continue_final_message": True,
            "add_generation_prompt": False,
        }

    def _id_prompt(self, prompt: list[int], joint: Joint) -> dict[str, Any]:
        joint.is_redressed = self._ask.api is Api.CHAT
        changes = redress.completion_fields(self._ask, self._engine) if joint.is_redressed else {}
        return changes | {"prompt": _encoded(prompt)}

    def _complete(self, changes: dict[str, Any], joint: Joint, prompt_length: int | None) -> Continuation:
        if not self._ask.shows_tokens:
            self._record.rewind_to(joint.seam.count)
        changes = {**_SPENT, **self._limits(joint, prompt_length), **self._watch_stops(joint), **changes}
        return Continuation(changes, joint)

    def _limits(self, joint: Joint, prompt_length: int | None) -> dict[str, Any]:
        ask, params, engine, spent = self._ask, self._ask.params, self._engine, joint.seam.count or 0
        if ask.api is Api.CHAT:
            named = ask.max_tokens or engine.chat_default_limit
        elif "max_tokens" in ask:
            named = params.max_tokens or engine.completions_null_limit
        else:
            named = COMPLETIONS_DEFAULT_MAX_TOKENS
        limits = [limit - spent for limit in (named, engine.max_new_tokens) if limit]
        # Completions need a number, and text that is tokenized again may have grown.
        if engine.context and prompt_length and (limits or joint.is_redressed):
            limits.append(engine.context - prompt_length)
        if not limits:
            if joint.is_redressed:
                raise MismatchError("the engine's context length is unknown", engine_refused=True)
            return {"min_tokens": max(params.min_tokens - spent, 0)} if params.min_tokens else {}
        # The last token of an answer is never delivered ahead of the stream's end, so one is always left.
        left = max(min(limits), 1)
        fields = {name: left for name in ("max_tokens", "max_completion_tokens") if ask.sets(name)}
        if joint.is_redressed or ask.api is Api.COMPLETIONS or not fields:
            fields["max_tokens"] = left
        if params.min_tokens:
            fields["min_tokens"] = min(max(params.min_tokens - spent, 0), left)
        return fields

    def _watch_stops(self, joint: Joint) -> dict[str, Any]:
        ask, params, record, seam = self._ask, self._ask.params, self._record, joint.seam
        if not ask.stops:
            return {}
        channel = record.text.get(record.last_channel, b"")
        before = channel[: len(channel) - seam.overlap].decode()
        keeps_stop = bool(params.include_stop_str_in_output)
        scanner = StopScanner(ask.stops, before, seam.pending, keeps_stop=keeps_stop)
        if not scanner.is_inside_a_stop:
            return {}
        joint.scanner = scanner
        # Without the engine's lag, the stop is seen at its own token. But the same field makes vLLM spell out
        # the token that ends an answer, unless it skips special tokens, which parsers turn off.
        may_show_last_token = params.skip_special_tokens is False or ask.sets("stop_token_ids")
        if (
            keeps_stop
            or may_show_last_token
            or ask.offers_tools
            or REASONING in record.text
            or self._engine.reasons
        ):
            return {}
        joint.scans_to_the_end = True
        return {"include_stop_str_in_output": True}

    async def _render_chat(self) -> list[int]:
        ask = self._ask
        fields = {name: ask.read(name) for name in ("messages", "add_generation_prompt") if name in ask}
        prompt = await self._tokens_of(fields | {"add_special_tokens": bool(ask.read("add_special_tokens"))})
        if self._record.prompt_tokens not in (None, len(prompt)):
            raise MismatchError("/tokenize renders another prompt", engine_refused=True)
        return prompt

    async def _tokenize(self, text: str, *, as_prompt: bool = False) -> list[int]:
        adds_bos = as_prompt and self._ask.read("add_special_tokens") is not False
        return await self._tokens_of({"prompt": text, "add_special_tokens": adds_bos})

    async def _tokens_of(self, fields: Document) -> list[int]:
        match await self._consult("/tokenize", {name: write_value(value) for name, value in fields.items()}):
            case {"tokens": list(tokens)}:
                return tokens
        raise MismatchError("/tokenize gave no tokens", engine_refused=True)

    async def _detokenize(self, ids: list[int]) -> str:
        match await self._consult("/detokenize", {"tokens": ids}):
            case {"prompt": str(text)}:
                return text
        raise MismatchError("/detokenize gave no text", engine_refused=True)


def _only_prompt(ask: Ask) -> str | list[int]:
    prompt = ask.read("prompt")
    only: str | list[int] = (
        prompt[0] if isinstance(prompt, list) and not isinstance(prompt[0], int) else prompt
    )
    return only


def _encoded(ids: list[int]) -> msgspec.Raw:
    """As Python objects, ids take six times the memory, for as long as the leg lasts."""
    return msgspec.Raw(msgspec.json.encode(ids))

"""A leg of a chat or completions stream."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from proxy.apis import sse
from proxy.apis.codec import Document
from proxy.apis.failures import Failure, FailureKind
from proxy.apis.http import Request
from proxy.engine.features import Features
from proxy.worker.stream.ask import Api, Ask
from proxy.worker.stream.extras import Extras, hide_prompt_ids, lift_prompt_ids, prompt_ids_in
from proxy.worker.stream.joint import REASONING_FIELDS, Joint
from proxy.worker.stream.leg import RecordingLeg, Terms
from proxy.worker.stream.methods import Method, Mode, Shape, safe_methods
from proxy.worker.stream.record import CONTENT, ID_SIZE, IDS, LOGPROBS, REASONING, pack_ids, unpack_ids
from proxy.worker.stream.tally import Tally
from proxy.worker.stream.token_run import MOST_BYTES, MOST_TOKENS, TokenRun, holds_only_text
from proxy.worker.stream.transcript import Cursor, Key, MismatchError, whole

_IDENTITY = ("id", "created", "model")
_CUT_CALL = Failure(FailureKind.REJECTED, "a tool call ends inside its arguments")


@dataclass(frozen=True, slots=True)
class Plan:
    build_request: Callable[[], Request]
    engine: Features
    extras: Extras
    method: Method | None = None
    joint: Joint | None = None


class ChoicesLeg(RecordingLeg):
    def __init__(self, ask: Ask, terms: Terms, plan: Plan) -> None:
        record, joint = terms.record, plan.joint
        behind = None if joint is None else {record.last_channel: joint.seam.overlap}
        super().__init__(plan.build_request, terms, plan.method, behind)
        self._ask = ask
        self._plan = plan
        self._joint = joint
        self._rewrites |= bool(plan.extras)
        self._tally = Tally() if ask.has_one_choice else None
        self._tokens = Cursor(record.tokens, self._tokens_behind(), ordered=False)
        self._count_before = 0 if joint is None else joint.seam.count
        self._count = self._count_before
        self._ids_go_on = joint is None or (record.has_all_ids and joint.seam.spells_text)
        self._reasoning_span = record.reasoning_span if joint else (0, 0)
        self._last_channel = record.last_channel
        self._next_offset = record.next_offset
        if ask.offers_tools and terms.mode is not Mode.LIVE:
            self._max_textless = math.inf  # Some parsers show nothing until a call is whole.
        # A template may trim a final message, so a cut for the text method should not follow white space.
        has_ids = plan.engine.returns_ids and self._ids_go_on
        self._waits_out_spaces = ask.api is Api.CHAT and (not has_ids or ask.has_media)

    def lighten(self, events: bytes) -> bytes:
        if self.method is None and self._plan.extras.ids and not self._record.knows_prompt:
            events, self._record.prompt_ids = lift_prompt_ids(events)
        return events

    def end_run(self) -> None:
        """Records the run's tokens as if they had come in one event."""
        run, self.run = self.run, None
        if run is None or not run.sent_at:
            return
        try:
            text, ids = run.read()
        except ValueError:
            self._lose_track()
        else:
            said = {run.field: text}
            self._splice_choice({}, {"token_ids": ids, **(said if run.field == "text" else {"delta": said})})
        self.release()
        self._record.sent_at = run.sent_at

    def _begin_run(self, event: bytes, sent: bytes, document: Document, spare_bytes: int) -> None:
        if self.method is not None or self._waits_out_spaces or spare_bytes < MOST_BYTES:
            return
        if self._count is not None and self._has_all_ids() and holds_only_text(document):
            limit = self._ask.max_tokens  # The token that reaches it is held.
            self.run = TokenRun.after(event, sent, limit - self._count - 1 if limit else MOST_TOKENS)

    def _tokens_behind(self) -> dict[Key, int]:
        tokens, joint = self._record.tokens, self._joint
        if joint is None:
            return whole(tokens)
        rewound = (self._record.count or 0) - (joint.seam.count or 0)
        return {IDS: rewound * ID_SIZE, LOGPROBS: rewound * (LOGPROBS in tokens)}

    def _splice(self, document: Document) -> bool:
        if self._joint is not None:
            self._joint.receive(document)
        self._identify(document)
        is_news = not document["choices"]
        for choice in document["choices"]:
            is_news |= self._splice_choice(document, choice)
        if self._terms.mode is Mode.HOLD and self._is_due and not self._could_be_resumed():
            self._holds_to_the_end = True
        if self._joint is not None:
            self._add_up(self._joint, document)
        is_only_usage = self._tally is not None and self._tally.has_only_a_total
        return self._plan.extras.erase(document, is_only_usage=is_only_usage) and (
            is_news or self.method is None
        )

    def _identify(self, chunk: Document) -> None:
        record = self._record
        if self.method is not None:
            if chunk.get("model") != record.identity.get("model"):
                raise MismatchError("the engine serves another model", engine_refused=True)
            chunk.update(record.identity)
        elif not record.identity:
            record.identity = {name: chunk[name] for name in _IDENTITY if name in chunk}
        if not record.knows_prompt and self._joint is None and self._tally and chunk["choices"]:
            if prompt := prompt_ids_in(chunk, chunk["choices"][0]):
                record.prompt_ids = msgspec.json.encode(prompt)
            elif usage := chunk.get("usage"):
                record.reported_prompt_tokens = usage["prompt_tokens"]

    def _splice_choice(self, chunk: Document, choice: Document) -> bool:
        index, delta = choice.get("index", 0), choice.get("delta")
        count_before = self._count
        if self._tally is not None:
            is_output = delta is None or any(value for name, value in delta.items() if name != "role")
            self._tally.observe(choice, chunk.get("usage"), is_output=is_output)
            count = self._tally.count
            self._count = None if count is None or self._count_before is None else self._count_before + count
        thinks = delta is not None and self._gather_reasoning(delta)
        if self._joint is not None and self._tally is not None:
            self._joint.join(choice, self._tally.count)
        if self.method is not None and (delta is not None or self._text.has((index, "content"))):
            hide_prompt_ids(chunk, choice)

        added = self._text.added
        if delta is None:
            choice["text"] = self._splice_text((index, "content"), choice["text"])
        else:
            self._splice_delta(index, delta)
            if thinks and count_before is not None and self._count is not None:
                start = self._reasoning_span[0] if self._reasoning_span[1] else count_before
                self._reasoning_span = start, self._count
        has_tokens = self._splice_tokens(index, choice)
        if reason := choice.get("finish_reason"):
            self._finish(index, choice, reason)
        elif self._count and self._count >= (self._ask.max_tokens or math.inf):
            self._holds_to_the_end = True  # No request can ask for no more tokens.
        return has_tokens or self._text.added > added

    def _gather_reasoning(self, delta: Document) -> bool:
        """Leaves reasoning under one key. Releases use either name, or both."""
        if "reasoning_content" not in delta and "reasoning" not in delta:
            return False
        names = tuple(name for name in REASONING_FIELDS if delta.get(name))
        if names:
            self._record.reasoning_fields = self._record.reasoning_fields or names
            delta["reasoning"] = delta[names[0]]
            delta.pop("reasoning_content", None)
        return bool(names)

    def _splice_delta(self, index: int, delta: Document) -> None:
        if self.method is not None:
            delta.pop("role", None)
        if thought := delta.get("reasoning"):
            del delta["reasoning"]
            thought = self._splice_text((index, "reasoning"), thought)
            delta.update(dict.fromkeys(self._record.reasoning_fields, thought))
        for name, value in delta.items():
            if value and name not in ("role", "tool_calls", *REASONING_FIELDS):
                delta[name] = self._splice_text((index, name), value)
        if calls := delta.get("tool_calls"):
            self._hold_tool_call()
            delta["tool_calls"] = [call for call in calls if self._splice_call(index, call)]
            if not delta["tool_calls"]:
                del delta["tool_calls"]

    def _splice_text(self, key: Key, text: str) -> str:
        if text and (text := self._new_text(key, text)):
            self._last_channel = key
            self._is_due |= not (self._waits_out_spaces and text.isspace())
        return text

    def _splice_call(self, index: int, call: Document) -> bool:
        added, function, key = self._text.added, call.get("function") or {}, (index, call.get("index", 0))
        # The client keeps the id that it got first.
        if call.get("id") and not self._text.advance((*key, "id"), b"."):
            del call["id"]
            call.pop("type", None)
        for name in ("name", "arguments"):
            if function.get(name):
                function[name] = self._splice_text((*key, name), function[name])
        return self._text.added > added

    def _splice_tokens(self, index: int, choice: Document) -> bool:
        """Whether the client is to get ids or log-probabilities that it does not have."""
        is_news = False
        if ids := choice.get("token_ids"):
            new = self._tokens.advance((index, "ids"), pack_ids(ids))
            if len(new) < len(ids) * ID_SIZE:
                choice["token_ids"] = unpack_ids(new)
            is_news = bool(new) and not self._plan.extras.ids
        if logprobs := choice.get("logprobs"):
            entries = len(logprobs.get("content") or logprobs.get("tokens") or ())
            new_entries = len(self._tokens.advance((index, "logprobs"), b"." * entries))
            if new_entries < entries:
                for name, column in logprobs.items():
                    logprobs[name] = column and column[entries - new_entries :]
            if offsets := logprobs.get("text_offset"):
                if self._joint is not None:
                    offsets = [offset - offsets[0] + self._next_offset for offset in offsets]
                logprobs["text_offset"] = offsets
                self._next_offset = offsets[-1] + len(logprobs["tokens"][-1])
            is_news |= new_entries > 0
        return is_news

    def _finish(self, index: int, choice: Document, reason: str) -> None:
        if not self._text.advance((index, "finish"), reason.encode()):
            choice["finish_reason"] = None
        elif self._tally is None:
            self._is_due = True
        else:
            # Until the stream's end has come too, a death rewinds to before the last token.
            self._holds_to_the_end = True
        if reason == "tool_calls" and self._terms.mode is not Mode.LIVE and self._has_a_cut_call(index):
            # Release 0.20 reports an abort this way.
            self.doubt = _CUT_CALL

    def _has_a_cut_call(self, index: int) -> bool:
        try:
            for key, text in self._text.staged().items():
                if key[0] == index and key[-1] == "arguments":
                    msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return self._record.why_lost is None
        return False

    def _add_up(self, joint: Joint, chunk: Document) -> None:
        if joint.seam.count is None:
            chunk.pop("usage", None)  # It would describe only this leg.
        elif usage := chunk.get("usage"):
            if chunk["choices"] and self._tally and self._tally.count is not None:
                usage["completion_tokens"] = self._tally.count
            joint.add_up(usage, self._reasoning_tokens())
        if joint.stopped_early:
            self.ending = self._final_usage(chunk) + sse.encode_event(b"[DONE]")

    def _final_usage(self, last_chunk: Document) -> bytes:
        options, prompt = self._ask.params.stream_options, self._record.prompt_tokens
        if not (options and options.include_usage) or prompt is None or self._count is None:
            return b""
        usage: Document = {"prompt_tokens": prompt, "total_tokens": prompt + self._count}
        usage["completion_tokens"] = self._count
        if self._reasoning_tokens():
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens()}
        chunk = {**self._record.identity, "object": last_chunk.get("object"), "choices": [], "usage": usage}
        return sse.encode_event(msgspec.json.encode(chunk))

    def _reasoning_tokens(self) -> int:
        return self._reasoning_span[1] - self._reasoning_span[0]

    def _has_all_ids(self) -> bool:
        return self._ids_go_on and self._tally is not None and self._tally.has_all_ids

    def _could_be_resumed(self) -> bool:
        text = self._text
        other = any(key not in (CONTENT, REASONING) for key in text.staged())
        shape = Shape(
            text.has(CONTENT), text.has(REASONING), other, self._has_all_ids(), self._count is not None
        )
        return bool(safe_methods(self._ask, shape, self._plan.engine))

    def _added(self) -> int:
        return self._text.added + self._tokens.added

    def _commit(self) -> None:
        record = self._record
        self._text.commit()
        self._tokens.commit()
        # A replay can bring new text while the ids that ran ahead of it are still being compared.
        if not self._tokens.is_behind or not self._has_all_ids():
            record.count, record.has_all_ids = self._count, self._has_all_ids()
        record.reasoning_span, record.last_channel = self._reasoning_span, self._last_channel
        record.next_offset = self._next_offset

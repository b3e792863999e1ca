"""Writes the request that makes an engine go on where a stream was cut, by tokens or by text."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from proxy.apis.client_json import write_value
from proxy.apis.events import REASONING, TEXT
from proxy.apis.failures import MismatchError
from proxy.apis.features import Features
from proxy.apis.parsed_request import Document, NewPrompt, ParsedRequest
from proxy.worker.stream.cut import find_cut
from proxy.worker.stream.record import ResumeRecord
from proxy.worker.stream.rewriter import ContinuationRewriter
from proxy.worker.stream.stops import StopScanner
from proxy.worker.stream.transcript import Cut

_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
# Posts to a path of the engine, and raises MismatchError if it refuses.
Post = Callable[[str, Document], Awaitable[Document]]


class Continuation(NamedTuple):
    changes: Document  # To the client's body.
    target: bytes
    rewriter: ContinuationRewriter


class ContinuationBuilder:
    def __init__(self, request: ParsedRequest, record: ResumeRecord, engine: Features, post: Post) -> None:
        self._request = request
        self._record = record
        self._transcript = record.transcripts[0]
        self._engine = engine
        self._post = post

    async def by_tokens(self) -> Continuation:
        found = await find_cut(self._request, self._transcript, self._detokenize)
        if found is None:
            raise MismatchError("the ids do not spell the text that the client has", engine_refused=True)
        cut, answer = found
        ids = msgspec.json.decode(self._record.prompt_ids or b"[]", type=list[_Id])
        ids += self._transcript.ids()[: cut.tokens]
        return self._complete(cut, self._request.prompt_from_ids(ids, answer, self._engine), ids)

    async def by_text(self) -> Continuation:
        cut, prompt_tokens = await self._cut_for_text(), self._record.prompt_tokens
        answer = self._transcript.read(TEXT) + cut.pending
        prompt = await self._request.prompt_from_text(answer, prompt_tokens, self._engine, self._tokenize)
        return self._complete(cut, prompt, None)

    async def _cut_for_text(self) -> Cut:
        """Ids, where there are any, give back the text that a stop string made the engine keep."""
        request, transcript = self._request, self._transcript
        if transcript.has_all_ids and request.text_lags:
            with suppress(MismatchError):
                found = await find_cut(request, transcript, self._detokenize)
                if found and not found[0].overlap:
                    return found[0]
        if request.shows_tokens and request.text_lags:
            raise MismatchError("the client has tokens whose text is lost", engine_refused=True)
        return Cut(transcript.tokens, spells_text=not request.text_lags)

    def _complete(self, cut: Cut, prompt: NewPrompt, ids: list[int] | None) -> Continuation:
        if not self._request.shows_tokens:
            self._transcript.rewind_to(cut.tokens)
        changes, scanner = prompt.changes | self._limits(cut.tokens or 0, prompt), self._stop_scanner(cut)
        if scanner and scanner.sees_all_stops:
            changes["include_stop_str_in_output"] = True
        rewriter = ContinuationRewriter(self._record, cut, prompt, ids, scanner)
        return Continuation(changes, prompt.target or self._request.request.target, rewriter)

    def _limits(self, spent: int, prompt: NewPrompt) -> Document:
        request, engine, prompt_tokens = self._request, self._engine, self._record.prompt_tokens
        limits = [limit - spent for limit in (request.token_limit(engine), engine.max_new_tokens) if limit]
        length = prompt.length or (prompt_tokens and prompt_tokens + spent)
        if engine.context and length and (limits or prompt.needs_limit):
            limits.append(engine.context - length)  # Text that is tokenized again may have grown.
        if prompt.needs_limit and not limits:
            raise MismatchError("the engine's context length is unknown", engine_refused=True)
        # The last token of an answer is never delivered ahead of the stream's end, so one is always left.
        fields = dict.fromkeys(prompt.limit_fields, max(min(limits), 1)) if limits else {}
        if request.min_tokens:
            fields["min_tokens"] = min([max(request.min_tokens - spent, 0), *fields.values()])
        return fields

    def _stop_scanner(self, cut: Cut) -> StopScanner | None:
        request, transcript = self._request, self._transcript
        if not request.stops:
            return None
        channel = transcript.channels.get(transcript.last_channel, b"")
        # If the engine leaves stop strings in, it keeps no text back, and a stop is seen at its own token.
        # But with a parser it would then spell out the token that ends the answer.
        has_parser = request.offers_tools or REASONING in transcript.channels or self._engine.reasons
        sees_all_stops = not (request.keeps_stop or request.may_show_last_token or has_parser)
        delivered = channel[: len(channel) - cut.overlap].decode()
        scanner = StopScanner(request, delivered, cut.pending, sees_all_stops=sees_all_stops)
        return scanner if scanner.is_inside_a_stop else None

    async def _tokenize(self, fields: Document) -> list[int]:
        match await self._post("/tokenize", {name: write_value(value) for name, value in fields.items()}):
            case {"tokens": list(tokens)}:
                return tokens
        raise MismatchError("/tokenize gave no tokens", engine_refused=True)

    async def _detokenize(self, ids: list[int]) -> str:
        match await self._post("/detokenize", {"tokens": ids}):
            case {"prompt": str(text)}:
                return text
        raise MismatchError("/detokenize gave no text", engine_refused=True)

"""Writes the request that makes an engine go on where a choice was cut, by tokens or by text."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, NamedTuple

import msgspec

from proxy.apis.events import LENGTH, REASONING, STOP, TEXT
from proxy.apis.failures import MismatchError
from proxy.apis.features import Features
from proxy.apis.parsed_request import Document, NewPrompt, ParsedRequest
from proxy.worker.stream.cut import find_cut
from proxy.worker.stream.rebuild import spell_out
from proxy.worker.stream.record import ResumeRecord
from proxy.worker.stream.rewriter import ContinuationRewriter
from proxy.worker.stream.steering import Steering
from proxy.worker.stream.stops import StopScanner
from proxy.worker.stream.tokenizer import Tokenizer
from proxy.worker.stream.transcript import Cut

_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class Continuation(NamedTuple):
    request: ParsedRequest
    changes: Document  # To its body.
    target: bytes
    rewriter: ContinuationRewriter


class ContinuationBuilder:
    def __init__(
        self,
        request: ParsedRequest,
        record: ResumeRecord,
        choice: int,
        engine: Features,
        tokenizer: Tokenizer,
        steering: Steering | None,
    ) -> None:
        self._request = request
        self._prompt = record.prompt(choice)
        self._transcript = record.transcripts[choice]
        self._engine = engine
        self._tokenizer = tokenizer
        self._steering = steering

    async def by_tokens(self) -> Continuation:
        transcript, engine = self._transcript, self._engine
        found = await find_cut(self._request, transcript, self._tokenizer.detokenize)
        if found is None:
            raise MismatchError("the ids do not spell the text that the client has", engine_refused=True)
        cut, answer = found
        ids = msgspec.json.decode(self._prompt.ids or b"[]", type=list[_Id]) + transcript.ids()[: cut.tokens]
        prompt = self._request.prompt_from_ids(ids, answer, engine, is_reasoning=transcript.is_reasoning)
        prompt = self._trim_as_the_parser_did(prompt, answer) if prompt.translate else prompt
        return await self._complete(cut, prompt, ids if engine.returns_ids else None)

    async def by_text(self) -> Continuation:
        transcript, engine = self._transcript, self._engine
        if transcript.is_reasoning:  # Few templates can leave it open, so the model has to answer now.
            transcript.end_reasoning(has_tag=False)
        cut, answer = await self._cut_for_text()
        tokenize = self._tokenizer.tokenize
        prompt = await self._request.prompt_from_text(answer, self._prompt.tokens, engine, tokenize)
        if prompt.trimmed and cut.tokens and not self._request.shows_tokens:
            with suppress(MismatchError):  # The model will write them again, and they must count once.
                spaces = await tokenize({"prompt": prompt.trimmed, "add_special_tokens": False})
                cut = replace(cut, tokens=max(cut.tokens - len(spaces), 0), spells_text=False)
        return await self._complete(cut, self._trim_as_the_parser_did(prompt, answer), None)

    async def _cut_for_text(self) -> tuple[Cut, str]:
        """Ids, where there are any, give back what a stop string kept back and what a parser dropped."""
        request, transcript, tags = self._request, self._transcript, self._engine.reasoning_tags
        has_reasoning = REASONING in transcript.channels
        if transcript.has_all_ids and (request.text_lags or has_reasoning):
            with suppress(MismatchError):
                found = await find_cut(request, transcript, self._tokenizer.detokenize)
                if found and not found[0].overlap:
                    cut, answer = found
                    if tags and has_reasoning:  # The start tag may have been in the prompt.
                        return cut, tags.start + answer.removeprefix(tags.start)
                    return cut, transcript.read(TEXT) + cut.pending
        if request.shows_tokens and request.text_lags:
            raise MismatchError("the client has tokens whose text is lost", engine_refused=True)
        return Cut(transcript.tokens, spells_text=not request.text_lags), spell_out(transcript, self._engine)

    def _trim_as_the_parser_did(self, prompt: NewPrompt, answer: str) -> NewPrompt:
        """One that drops the white space after the start tag would have dropped that before the text too."""
        transcript = self._transcript
        reasoning = transcript.read(REASONING)
        is_text_next = reasoning and not transcript.is_reasoning and TEXT not in transcript.channels
        if is_text_next and answer.partition(reasoning[:16])[0][-1:].isspace():
            return msgspec.structs.replace(prompt, trimmed="\n\n")
        return prompt

    async def _complete(self, cut: Cut, prompt: NewPrompt, ids: list[int] | None) -> Continuation:
        request, transcript, changes = self._request, self._transcript, prompt.changes
        left = self._tokens_left(cut.tokens or 0, prompt)
        if not request.shows_tokens:
            if cut.tokens and left and left < 0:  # Its text has grown on being tokenized again.
                cut = replace(cut, tokens=max(cut.tokens + left, 0))
            transcript.rewind_to(cut.tokens)
        if left is not None and left < 1:  # No request can ask for none.
            cut = replace(cut, finish=LENGTH)
        elif self._steering:
            delivered = transcript.channels.get(TEXT, b"")[: -cut.overlap or None].decode()
            step = await self._steering.begin_leg(delivered, cut.pending)
            if step and step.regex is None:
                cut = replace(cut, finish=STOP)
            elif step and step.regex:
                changes = changes | request.constrain_to(step.regex, self._engine)
        changes = self._limits(cut.tokens or 0, 1 if cut.finish else left, prompt) | changes
        scanner = self._stop_scanner(cut)
        if scanner and scanner.sees_all_stops:
            changes["include_stop_str_in_output"] = True
        steering = None if cut.finish else self._steering
        rewriter = ContinuationRewriter(transcript, self._prompt.tokens, cut, prompt, ids, scanner, steering)
        return Continuation(request, changes, prompt.target or request.request.target, rewriter)

    def _tokens_left(self, spent: int, prompt: NewPrompt) -> int | None:
        request, engine, prompt_tokens = self._request, self._engine, self._prompt.tokens
        limits = [limit - spent for limit in (request.token_limit(engine), engine.max_new_tokens) if limit]
        length = prompt.length or (prompt_tokens and prompt_tokens + spent)
        if engine.context and length and (limits or prompt.needs_limit):
            limits.append(engine.context - length)  # Text that is tokenized again may have grown.
        if prompt.needs_limit and not limits:
            raise MismatchError("the engine's context length is unknown", engine_refused=True)
        return min(limits, default=None)

    def _limits(self, spent: int, left: int | None, prompt: NewPrompt) -> Document:
        fields = {} if left is None else dict.fromkeys(prompt.limit_fields, left)
        if self._request.min_tokens:
            # A grammar that has come to its end allows nothing else.
            still_owed = 0 if self._steering else max(self._request.min_tokens - spent, 0)
            fields["min_tokens"] = min([still_owed, *fields.values()])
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

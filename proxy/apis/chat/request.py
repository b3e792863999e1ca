"""A chat request, and the ways in which engines take up its answer."""

from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from proxy.apis.chat.from_completions import completion_to_chat
from proxy.apis.choices_request import SPENT_FIELDS, ChoicesRequest
from proxy.apis.client_json import first_byte, split, write_ids, write_value
from proxy.apis.conversation import Message
from proxy.apis.failures import MismatchError
from proxy.apis.features import Features, ReasoningTags
from proxy.apis.http import Request
from proxy.apis.nesting import UNREADABLE
from proxy.apis.parsed_request import AddedFields, Delivered, Document, NewPrompt, Tokenize

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
_TEMPLATE_FIELDS = ("tools", "documents", "chat_template", "chat_template_kwargs")
_PROMPT_FIELDS = (
    *("messages", "tools", "chat_template", "chat_template_kwargs", "mm_processor_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
_CHAT_ONLY = (
    *("messages", "tool_choice", "parallel_tool_calls", "top_logprobs", "max_completion_tokens"),
    *("add_generation_prompt", "continue_final_message", *_TEMPLATE_FIELDS),
    *("include_reasoning", "reasoning_effort", "mm_processor_kwargs"),
)
_OLD_CHAT_TEMPERATURE = 0.7  # Completions default to 1.


class _Part(msgspec.Struct):
    type: Any = None


class ChatRequest(ChoicesRequest):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        params, tool_choice = self.params, self.read("tool_choice")
        self.offers_tools = self.sets("tools") and tool_choice != "none"
        # Under a grammar, that field also tells the engine not to wait for the reasoning's end.
        is_constrained = self.has_grammar or (self.offers_tools and tool_choice not in (None, "auto"))
        self.hides_reasoning = params.include_reasoning is False and not is_constrained
        self.shows_tokens = bool(params.logprobs or params.return_token_ids)
        self.max_tokens = params.max_completion_tokens or params.max_tokens

    def added_fields(self, engine: Features) -> AddedFields:
        # Before 0.13, ids alone do not give the count.
        ids_suffice = engine.returns_ids and engine.chat_takes_ids
        added = self._ask_for(engine, ids=engine.returns_ids, usage=not ids_suffice)
        if self.hides_reasoning and engine.returns_ids:  # The engine would hide the ids too.
            return replace(added, fields=added.fields | {"include_reasoning": True}, reasoning=True)
        return added

    def can_rebuild_ids(self, delivered: Delivered, engine: Features) -> bool:
        if engine.strict or self.shows_tokens or self.sets("truncate_prompt_tokens"):
            return False
        if delivered.reasoning:
            return engine.reasoning_tags is not None
        return engine.returns_ids and not delivered.is_counted

    async def tokenize_prompt(self, tokenize: Tokenize) -> list[int]:
        fields = {name: self.read(name) for name in _PROMPT_FIELDS if self.read(name) is not None}
        options = fields.get("chat_template_kwargs", {})
        if effort := self.read("reasoning_effort"):  # /tokenize knows it only in the template's terms.
            options = {"enable_thinking": effort != "none", **options, "reasoning_effort": effort}
        if documents := self.read("documents"):
            options = options | {"documents": documents}
        return await tokenize(fields | ({"chat_template_kwargs": options} if options else {}))

    def tokens_are_safe(self, delivered: Delivered, engine: Features) -> bool:
        if self._has_media:
            # Ids can be passed only as their text here. That may not match, so plain content goes by text.
            return delivered.reasoning
        if engine.chat_takes_ids:
            return True
        if engine.reasoning_tags is None and delivered.reasoning:
            return True  # As with media, unless it is through with reasoning and can call no tool.
        return delivered.is_reasoning or not self.offers_tools

    def text_is_safe(self, delivered: Delivered, engine: Features) -> bool:
        params = self.params
        if delivered.reasoning and engine.reasoning_tags is None:
            return False
        if (self.max_tokens or self.min_tokens or params.stream_options) and not delivered.is_counted:
            return False
        if engine.strict and (self._has_media or any(map(self.sets, _TEMPLATE_FIELDS))):
            return False  # Its /tokenize renders none of these.
        return super().text_is_safe(delivered, engine) and not (params.echo and params.continue_final_message)

    def may_lose_spaces(self, *, has_ids: bool) -> bool:
        return not has_ids or self._has_media

    def token_limit(self, engine: Features) -> int | None:
        return self.max_tokens or engine.chat_default_limit

    def prompt_from_ids(
        self, ids: list[int], answer: str, engine: Features, *, is_reasoning: bool
    ) -> NewPrompt:
        if not self._has_media:
            if engine.chat_takes_ids:
                return self._as_chat({"kv_transfer_params": {"prompt_token_ids": write_ids(ids)}}, len(ids))
            if is_reasoning and engine.reasoning_tags:
                return self._via_completions(ids, engine, engine.reasoning_tags)
            if not (is_reasoning or self.offers_tools):
                return self._via_completions(ids, engine)
        return self._as_chat(self._with_prefill(answer), len(ids))

    async def prompt_from_text(
        self, answer: str, prompt_tokens: int | None, engine: Features, tokenize: Tokenize
    ) -> NewPrompt:
        if not engine.strict:
            return await self._as_message(answer, engine.reasoning_tags, tokenize)
        names = [name for name in ("messages", "add_generation_prompt") if name in self._fields]
        adds_bos = bool(self.read("add_special_tokens"))
        ids = await tokenize({name: self.read(name) for name in names} | {"add_special_tokens": adds_bos})
        if prompt_tokens not in (None, len(ids)):
            raise MismatchError("/tokenize renders another prompt", engine_refused=True)
        ids += await tokenize({"prompt": answer, "add_special_tokens": False})
        return self._via_completions(ids, engine)

    async def _as_message(self, answer: str, tags: ReasoningTags | None, tokenize: Tokenize) -> NewPrompt:
        """Templates differ in what they make of it, so /tokenize is asked."""

        async def render(text: str, reasoning: str | None) -> list[int] | None:
            with suppress(MismatchError):
                return await self.changed(self._with_prefill(text, reasoning)).tokenize_prompt(tokenize)
            return None

        reasoning = None
        # One that writes the tags in its own way refuses them in the text.
        if tags and answer.startswith(tags.start) and await render(answer, None) is None:
            reasoning, _, answer = answer.removeprefix(tags.start).partition(tags.end)
        kept = answer.rstrip()  # Some trim a message. Where that is unknown, Lifeline does.
        if kept != answer and not self._has_media:
            whole = await render(answer, reasoning)
            kept = answer if whole and whole != await render(kept, reasoning) else kept
        return self._as_chat(self._with_prefill(kept, reasoning), None, answer[len(kept) :])

    @cached_property
    def _has_media(self) -> bool:
        try:
            messages = split(self._fields.get("messages", Raw(b"[]")), list[Message])
            # Plain text is left undecoded: it can be megabytes.
            contents = [each.content for each in messages if first_byte(each.content) not in b'"n']
            parts = [part for each in contents for part in split(each, list[str | _Part])]
        except UNREADABLE:
            return True
        return any(isinstance(part, _Part) and part.type not in _TEXT_PARTS for part in parts)

    def _with_prefill(self, text: str, reasoning: str | None = None) -> Document:
        messages = self.read("messages")
        if not self.params.continue_final_message:
            messages.append({"role": "assistant", "content": text})
        elif isinstance(content := messages[-1].get("content"), list):
            content[-1]["text"] = content[-1].get("text", "") + text
        else:
            messages[-1]["content"] = (content or "") + text
        if reasoning:
            messages[-1]["reasoning"] = reasoning
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        return {"messages": write_value(messages), **flags}

    def _as_chat(self, changes: Document, length: int | None, trimmed: str = "") -> NewPrompt:
        limit_fields = [name for name in ("max_tokens", "max_completion_tokens") if self.sets(name)]
        return NewPrompt(SPENT_FIELDS | changes, length, limit_fields or ["max_tokens"], trimmed=trimmed)

    def _via_completions(
        self, ids: list[int], engine: Features, tags: ReasoningTags | None = None
    ) -> NewPrompt:
        """For engines whose chat route cannot take up an answer. With `tags`, it ends with the reasoning."""
        top = self.params.top_logprobs or 0
        changes: Document = SPENT_FIELDS | dict.fromkeys(_CHAT_ONLY, msgspec.UNSET)
        changes |= {"prompt": write_ids(ids), "logprobs": top if self.params.logprobs else msgspec.UNSET}
        if engine.strict and "temperature" not in self._fields:
            changes["temperature"] = _OLD_CHAT_TEMPERATURE
        if tags:  # `min_tokens` would forbid the tag.
            stop_ids = [*(self.read("stop_token_ids") or ()), tags.end_id]
            changes |= {"stop_token_ids": stop_ids, "min_tokens": msgspec.UNSET}
        target = self.request.target.replace(b"/chat/", b"/", 1)
        translate = partial(completion_to_chat, top, tags, self.offers_tools)
        return NewPrompt(changes, len(ids), needs_limit=True, target=target, translate=translate)

"""Which ways to go on are safe for a stream, best first. No I/O."""

from enum import StrEnum
from typing import NamedTuple

from proxy.engine.features import Features
from proxy.worker.stream.ask import Api, Ask
from proxy.worker.stream.record import CONTENT, REASONING, Record

# The most capable engine: what cannot be resumed here cannot be resumed anywhere.
BEST = Features(counts=True, returns_ids=True, chat_takes_ids=True)


class Mode(StrEnum):
    AUTO = "auto"
    LIVE = "live"
    HOLD = "hold"
    OFF = "off"


class Method(StrEnum):
    TOKENS = "tokens"
    TEXT = "text"
    REPLAY = "replay"
    HOLD = "hold"


class Shape(NamedTuple):
    """What the delivered part of an answer consists of, and what is known of its tokens."""

    content: bool
    reasoning: bool
    other: bool  # Such as a tool call.
    has_all_ids: bool
    is_counted: bool

    @classmethod
    def of(cls, record: Record) -> "Shape":
        other = any(key not in (CONTENT, REASONING) for key in record.text)
        has_all_ids = record.has_all_ids and record.prompt_ids is not None
        return cls(
            CONTENT in record.text, REASONING in record.text, other, has_all_ids, record.count is not None
        )


def safe_methods(ask: Ask, shape: Shape, engine: Features) -> list[Method]:
    methods = []
    # A grammar starts over at a cut, which does no harm while the model is still thinking.
    if ask.can_be_continued and not shape.other and not (ask.has_grammar and shape.content):
        if _tokens_are_safe(ask, shape, engine):
            methods.append(Method.TOKENS)
        if _text_is_safe(ask, shape, engine):
            methods.append(Method.TEXT)
    if ask.is_deterministic:
        # Without ids, the text that a stop string kept back is lost at a cut, but its tokens still count.
        cut_changes_result = ask.depends_on_history or (ask.text_lags and not shape.has_all_ids)
        methods.insert(0 if cut_changes_result else len(methods), Method.REPLAY)
    return methods


def _tokens_are_safe(ask: Ask, shape: Shape, engine: Features) -> bool:
    if not (shape.has_all_ids and engine.returns_ids):
        return False
    if ask.api is Api.COMPLETIONS:
        return True
    if ask.has_media:
        # Ids can be passed only as their text here. That may not match, so plain content goes by text.
        return shape.reasoning
    return engine.chat_takes_ids or not (shape.reasoning or ask.offers_tools)


def _text_is_safe(ask: Ask, shape: Shape, engine: Features) -> bool:
    params = ask.params
    # Only an engine with a reasoning parser withholds ids. What it has thought is not in the text.
    hides_reasoning = params.include_reasoning is False and not shape.has_all_ids and not engine.strict
    if shape.reasoning or hides_reasoning or ask.sets("truncate_prompt_tokens"):
        return False
    needs_count = ask.api is Api.COMPLETIONS or any(
        (params.max_tokens, params.max_completion_tokens, params.min_tokens, params.stream_options)
    )
    if needs_count and not shape.is_counted:
        return False
    if ask.shows_tokens and ask.text_lags and not shape.has_all_ids:
        return False  # The client has log-probabilities of text that is lost.
    if ask.api is Api.COMPLETIONS:
        return not params.echo or ask.is_text("prompt")
    if params.echo and params.continue_final_message:
        return False
    # /tokenize of a strict engine renders none of these.
    unrendered = ("tools", "documents", "chat_template", "chat_template_kwargs")
    return not engine.strict or not (ask.has_media or any(map(ask.sets, unrendered)))

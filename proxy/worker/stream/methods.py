"""Which ways to go on are safe for a stream, best first. No I/O."""

from enum import StrEnum

from proxy.apis.features import Features
from proxy.apis.parsed_request import Delivered, ParsedRequest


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


def safe_methods(request: ParsedRequest, delivered: Delivered, engine: Features) -> list[Method]:
    methods = []
    # Without ids, the text that a stop string kept back is lost at a cut, but its tokens still count.
    loses_text = request.text_lags and not delivered.has_all_ids
    # A grammar starts over at a cut, which does no harm while the model is still thinking.
    if request.can_be_continued and not delivered.other and not (request.has_grammar and delivered.text):
        if delivered.has_all_ids and engine.returns_ids and request.tokens_are_safe(delivered, engine):
            methods.append(Method.TOKENS)
        text_is_whole = not delivered.reasoning and not (loses_text and request.shows_tokens)
        if text_is_whole and request.text_is_safe(delivered, engine):
            methods.append(Method.TEXT)
    if request.is_deterministic:
        methods.insert(0 if request.depends_on_history or loses_text else len(methods), Method.REPLAY)
    return methods

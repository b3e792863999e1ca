"""Legs of the APIs whose streams open and close blocks: Messages and Responses. They go on by replay."""

from collections.abc import Callable

from proxy.apis.codec import Document
from proxy.apis.failures import Failure, FailureKind
from proxy.apis.http import Request
from proxy.worker.stream.ask import Ask
from proxy.worker.stream.leg import RecordingLeg, Terms
from proxy.worker.stream.methods import Method, Mode
from proxy.worker.stream.transcript import Key, MismatchError

_TEXT_OF_DELTA = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_LONGEST_ID = 512
_MAY_BE_ABORTED = Failure(FailureKind.REJECTED, "an aborted response marked as completed")


class _BlockLeg(RecordingLeg):
    def __init__(
        self, ask: Ask, terms: Terms, build_request: Callable[[], Request], method: Method | None
    ) -> None:
        super().__init__(build_request, terms, method)
        self._holds_to_the_end = terms.mode is Mode.HOLD and not ask.is_deterministic

    def _splice_text(self, key: Key, holder: Document, field: str) -> bool:
        if not holder[field]:
            return self.method is None
        holder[field] = self._new_text(key, holder[field])
        self._is_due = bool(holder[field])
        return self._is_due

    def _is_new(self, key: Key, *traits: object) -> bool:
        """For an event without text. A dying engine closes its open block, so these wait for later text."""
        return bool(self._text.advance(key, f"{traits}".encode()))

    def _check_model(self, model: object) -> None:
        if self._record.identity.setdefault("model", model) != model:
            raise MismatchError("the engine serves another model", engine_refused=True)


class MessagesLeg(_BlockLeg):
    def _splice(self, document: Document) -> bool:
        kind, block = document["type"], document.get("content_block") or {}
        delta = document.get("delta") or {}
        key = (0, document.get("index"), kind, delta.get("type"))
        if field := _TEXT_OF_DELTA.get(delta.get("type", "")):
            return self._splice_text(key, delta, field)
        if kind == "message_start":
            self._check_model(document["message"].get("model"))
        if block.get("type") == "tool_use":
            self._hold_tool_call()
        return self._is_new(key, block.get("type"), block.get("name"))


class ResponsesLeg(_BlockLeg):
    def __init__(
        self, ask: Ask, terms: Terms, build_request: Callable[[], Request], method: Method | None
    ) -> None:
        super().__init__(ask, terms, build_request, method)
        self._events = terms.record.events
        self._old_ids: dict[str, str] = {}  # By the ids that this leg's engine made up.

    def _splice(self, document: Document) -> bool:
        kind, item = document["type"], document.get("item") or {}
        key = (0, kind, *(document.get(name) for name in ("output_index", "content_index", "summary_index")))
        if isinstance(document.get("delta"), str):
            is_news = self._splice_text(key, document, "delta")
        else:
            is_news = self._is_new(key, item.get("type"), item.get("name"))
        if kind == "response.output_item.added":
            self._name_item(document["output_index"], item, is_news)
        if response := document.get("response"):
            self._name_response(response)
        if self.method is not None:
            self._rename(document)
            if "sequence_number" in document:
                document["sequence_number"] = self._events
        self._events += is_news
        return is_news

    def _name_item(self, index: int, item: Document, is_news: bool) -> None:
        if item.get("type") not in ("message", "reasoning"):
            self._hold_tool_call()
        for name in ("id", "call_id"):
            if len(str(item.get(name))) > _LONGEST_ID:
                raise ValueError("no id is this long")
            if name in item and is_news:
                self._record.identity[f"{name} {index}"] = item[name]
            elif name in item:
                self._old_ids[item[name]] = self._record.identity[f"{name} {index}"]

    def _name_response(self, response: Document) -> None:
        self._check_model(response.get("model"))
        for name in ("id", "created_at"):
            if name in response:
                response[name] = self._record.identity.setdefault(name, response[name])
        # Release 0.32 reports an abort this way too. Only a probe can tell.
        if response.get("status") == "completed":
            self.doubt = _MAY_BE_ABORTED

    def _rename(self, document: Document) -> None:
        for holder in (document, document.get("item"), *(document.get("response") or {}).get("output", ())):
            for name in ("id", "item_id", "call_id"):
                if holder and holder.get(name) in self._old_ids:
                    holder[name] = self._old_ids[holder[name]]

    def _commit(self) -> None:
        super()._commit()
        self._record.events = self._events

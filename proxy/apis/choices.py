"""Answers with `choices`."""

import re

from proxy.apis.codec import ABORTED, MARKED_FAILED, Codec, Document, Meaning, objects
from proxy.apis.failures import Failure


class Choices(Codec):
    """Chat, completions and the other routes that answer with `choices`."""

    streams = True
    has_end_event = True
    _notable_event = re.compile(rb'"(?:error|abort|detail)"|\[DONE\]')
    _notable_body = _sign_of_abort = re.compile(rb'"finish_reason"\s*:\s*"(?:abort|error)"')

    def _read_payload(self, document: Document) -> Meaning | Failure:
        if failure := self._read_answer(document):
            return failure
        choices = objects(document.get("choices"))
        return Meaning.PRELUDE if choices and all(map(_says_nothing, choices)) else Meaning.OUTPUT

    def _read_answer(self, document: Document) -> Failure | None:
        reasons = [choice.get("finish_reason") for choice in objects(document.get("choices"))]
        if "abort" in reasons:
            return ABORTED
        return MARKED_FAILED if "error" in reasons else None


def _says_nothing(choice: Document) -> bool:
    delta = choice.get("delta")
    if not isinstance(delta, dict) or any(value for key, value in delta.items() if key != "role"):
        return False
    return not (choice.get("finish_reason") or choice.get("token_ids") or choice.get("logprobs"))


CHOICES = Choices()

"""Tells from a model's tokenizer which tags it writes around its reasoning."""

from itertools import groupby

from proxy.apis.features import ReasoningTags

# The pairs of vLLM's reasoning parsers that have the form: start, reasoning, end, answer. The commonest is
# last, since a vocabulary may have inherited it beside the model's own.
_PAIRS = (
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<think>", "</think>"),
)
# Each end tag is repeated its own number of times, so that one request tries them all. A tag that is one
# token then shows as a run of that many equal ids.
_BY_REPEATS = dict(enumerate(_PAIRS, start=3))
TAG_PROBE = "".join(end * repeats for repeats, (_, end) in _BY_REPEATS.items())


def find_tags(probe_ids: list[int]) -> ReasoningTags | None:
    """The model's tags, given the ids of `TAG_PROBE`."""
    for token, run in groupby(probe_ids):
        if pair := _BY_REPEATS.get(len(list(run))):
            return ReasoningTags(*pair, end_id=token)
    return None

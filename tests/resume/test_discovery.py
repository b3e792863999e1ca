"""What Lifeline concludes from an engine's answers to its questions."""

import json
import re

import pytest

from proxy.apis.features import ReasoningTags
from proxy.engine.client import NoReplyError, Reply
from proxy.engine.features import discover


def reply(status, document):
    return Reply(status, json.dumps(document).encode())


def tokenizer(*whole):
    """A /tokenize that has one token for each character, and ids from 1000 for these pieces."""

    def tokenize(body):
        pieces = re.findall("|".join([*map(re.escape, whole), "."]), body["prompt"])
        return reply(200, {"tokens": [1000 + whole.index(p) if p in whole else ord(p) for p in pieces]})

    return tokenize


async def features_of(routes):
    async def ask(path, body):
        return routes[path](body) if path in routes else reply(404, {"detail": "Not Found"})

    return await discover(ask, lambda: None)


@pytest.mark.parametrize(
    ("pieces", "tags"),
    [
        (["</think>"], ReasoningTags("<think>", "</think>", 1000)),
        (["[/THINK]"], ReasoningTags("[THINK]", "[/THINK]", 1000)),
        (["</think>", "</seed:think>"], ReasoningTags("<seed:think>", "</seed:think>", 1001)),
        (["</", "think>"], None),
    ],
)
async def test_reasoning_tags_are_those_whose_end_is_one_token(pieces, tags):
    assert (await features_of({"/tokenize": tokenizer(*pieces)})).reasoning_tags == tags


def hang_up(body):
    raise NoReplyError("lost its connection")


@pytest.mark.parametrize(
    "tokenize",
    [
        hang_up,
        lambda _: reply(403, {}),
        lambda _: Reply(502, b"<html>"),
        lambda _: reply(200, {"tokens": "aaa"}),
    ],
)
async def test_a_closed_tokenize_means_no_tags(tokenize):
    assert (await features_of({"/tokenize": tokenize})).reasoning_tags is None

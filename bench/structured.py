"""Which way to resume sampled structured output saves the most cuts, on a real engine with no Lifeline.

Run it as `python -m bench.structured URL [replay] [continue]`, where an idle vLLM listens at URL. It exits
with 1 if steering saves under 95% of the cuts, or ends an answer that is not valid. Start a CPU engine with
`--max-num-batched-tokens 4096`: vLLM 0.32.0 on a CPU dies if it splits the prompt of a request with a seed.
"""

import asyncio
import json
import re
import statistics
import sys
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

import aiohttp
import jsonschema
from pydantic import BaseModel, Field

from proxy.apis.grammar import Checker, Constraint

ANSWERS, CUTS = 4, 8  # For each constraint, and for each answer.
RECORDED_TOKENS, MOST_TOKENS, MOST_ROUNDS = 64, 128, 32
TARGET = 0.95


class Item(BaseModel):
    name: str = Field(max_length=12)
    count: int = Field(ge=1, le=99)


class Order(BaseModel):
    status: Literal["open", "paid", "shipped"]
    items: list[Item] = Field(min_length=1, max_length=2)
    price: float = Field(ge=0, le=1000)


CHOICES = ["The review is positive.", "The review is negative.", "It is hard to say, since it is mixed."]
PHONE = r"[A-Z][a-z]{2,8} [A-Z][a-z]{2,8}, \(\d{3}\) \d{3}-\d{4}"
SQL = """
root ::= "SELECT " column (", " column)? " FROM " ("users" | "orders") " WHERE " test (" AND " test)? ";"
test ::= column (" = " | " > " | " < ") [0-9]{1,3}
column ::= "id" | "name" | "age"
"""
_COLUMN = "(id|name|age)"
_TEST = rf"{_COLUMN} [=><] \d{{1,3}}"
SQL_PATTERN = rf"SELECT {_COLUMN}(, {_COLUMN})? FROM (users|orders) WHERE {_TEST}( AND {_TEST})?;"

# No question spells out its constraint, so a model that goes on freely has only the answer so far to go by.
CASES = {
    "pydantic": ("Make up an order from a shop, as JSON.", Constraint("json", Order.model_json_schema())),
    "json_object": ("Give a cat's name and age as short JSON.", Constraint("json", {"type": "object"})),
    "choice": ("Judge this review: 'Good food, slow service.'", Constraint("choice", CHOICES)),
    "regex": ("Make up a name and a phone number.", Constraint("regex", PHONE)),
    "grammar": ("Write SQL that finds the users over 30.", Constraint("grammar", SQL)),
}


def is_valid(constraint, text):
    """Judges without llguidance."""
    if constraint.kind == "choice":
        return text in constraint.value
    if constraint.kind != "json":
        return bool(re.fullmatch(constraint.value if constraint.kind == "regex" else SQL_PATTERN, text))
    try:
        return jsonschema.Draft202012Validator(constraint.value).is_valid(json.loads(text))
    except ValueError:
        return False


@dataclass
class Answer:
    constraint: Constraint
    prompt: list[int]
    seed: int
    events: list[dict]

    @property
    def ids(self):
        return ids_of(self.events)


def ids_of(events):
    return [each for event in events for each in event["token_ids"] or ()]


class Engine:
    def __init__(self, session):
        self._session = session

    async def tokenize(self, question):
        body = {"messages": [{"role": "user", "content": question}]}
        async with self._session.post("/tokenize", json=body) as response:
            return (await response.json())["tokens"]

    async def stream(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 1, "stream": True, "return_token_ids": True} | fields
        async with self._session.post("/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]

    async def answer(self, constraint, prompt, seed):
        fields = {"structured_outputs": {constraint.kind: constraint.value}, "max_tokens": RECORDED_TOKENS}
        return Answer(constraint, prompt, seed, [e async for e in self.stream(prompt, seed=seed, **fields)])


async def record(engine, question, constraint):
    """Answers that end by themselves, and share their batch as they would in production."""
    prompt = await engine.tokenize(question)
    tries = await asyncio.gather(*(engine.answer(constraint, prompt, seed) for seed in range(2 * ANSWERS)))
    return [each for each in tries if each.events[-1]["finish_reason"] == "stop"][:ANSWERS]


async def replay(engine, answer):
    """The number of cuts, one after each token but the last, up to which a replay is the same."""
    again = await engine.answer(answer.constraint, answer.prompt, answer.seed)
    pairs = enumerate(zip(answer.ids[:-1], again.ids, strict=False))
    return next((at for at, (old, new) in pairs if old != new), len(answer.ids) - 1)


async def steer(engine, answer, cut):
    """How it ended, and after how many requests. With one, a free continuation would have done."""
    ids, text = ids_of(answer.events[:cut]), "".join(event["text"] for event in answer.events[:cut])
    fields = {}
    for rounds in range(1, MOST_ROUNDS + 1):
        checker, refused = Checker(answer.constraint, text), ""
        fields |= {"max_tokens": MOST_TOKENS - len(ids), "seed": 1000 * cut + 100 * answer.seed + rounds}
        async with aclosing(engine.stream(answer.prompt + ids, **fields)) as events:
            async for event in events:
                if not checker.accept(event["text"]):
                    refused = event["text"]
                    break
                text += event["text"]
                if event["finish_reason"] == "length":
                    return "too long", rounds
                if event["finish_reason"] and checker.is_complete:
                    return "saved" if is_valid(answer.constraint, text) else "invalid", rounds
                ids += event["token_ids"][: -1 if event["finish_reason"] else None]  # Not the end token.
        step = checker.next_step(refused)
        if step.regex is None:
            return "ended" if is_valid(answer.constraint, text) else "invalid", rounds
        fields["structured_outputs"] = {"regex": step.regex}
    return "too many rounds", MOST_ROUNDS


def cuts_of(answer):
    last = len(answer.events) - 1
    return sorted({1 + (last - 1) * (2 * each + 1) // (2 * CUTS) for each in range(CUTS)})


async def compare_replays(engine, recorded):
    answers = [each for group in recorded.values() for each in group]
    alone = [await replay(engine, each) for each in answers]
    shared = await asyncio.gather(*(replay(engine, each) for each in reversed(answers)))
    print("| Constraint | Cuts | Replay alone | Replay in a batch |\n|---|---|---|---|")
    results = iter(zip(alone, reversed(shared), strict=True))
    for name, group in recorded.items():
        by_itself, in_batch = map(sum, zip(*(next(results) for _ in group), strict=True))
        print(f"| {name} | {sum(len(each.ids) - 1 for each in group)} | {by_itself} | {in_batch} |")


async def compare_continuations(engine, recorded):
    print("| Constraint | Cuts | Free | Free, ended when whole | Steered | Median requests | Most | Lost |")
    print("|---" * 8 + "|")
    outcomes = []
    batches = [
        asyncio.gather(*(steer(engine, each, cut) for each in group for cut in cuts_of(each)))
        for group in recorded.values()
    ]
    for name, results in zip(recorded, await asyncio.gather(*batches), strict=True):
        rounds = [count for outcome, count in results if outcome in ("saved", "ended")]
        lost = [outcome for outcome, _ in results if outcome not in ("saved", "ended")]
        free = results.count(("saved", 1)), rounds.count(1)
        requests = f"{statistics.median(rounds or [0]):g}", max(rounds, default=0)
        row = name, len(results), *free, len(rounds), *requests, ", ".join(lost)
        print(f"| {' | '.join(map(str, row))} |")
        outcomes += [outcome for outcome, _ in results]
    saved = outcomes.count("saved") + outcomes.count("ended")
    return int("invalid" in outcomes or saved < TARGET * len(outcomes))


async def main(url, *parts):
    timeout = aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True) as session:
        engine = Engine(session)
        groups = await asyncio.gather(*(record(engine, *case) for case in CASES.values()))
        recorded = dict(zip(CASES, groups, strict=True))
        if not parts or "replay" in parts:
            await compare_replays(engine, recorded)
        return await compare_continuations(engine, recorded) if not parts or "continue" in parts else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])) if sys.argv[1:] else __doc__)

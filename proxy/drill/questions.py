"""The drill's questions, and their unbroken answers, taken from the engines without Lifeline between."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from proxy.drill.client import Answer, Json, Verdict
from proxy.drill.plan import DrillError

TOKENS = 48
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=30)


@dataclass(frozen=True)
class Questions:
    path: str
    unbroken: list[Answer]
    are_repeatable: bool  # Whether the engines gave the same text twice.

    def body(self, client: int) -> Json:
        # Lifeline knows a suspect request by its body, so no two may be the same.
        return self.unbroken[client].body | {"user": f"drill-{secrets.token_hex(6)}-{client}"}

    def unbroken_for(self, answer: Answer) -> Answer:
        return self.unbroken[int(answer.body["user"].rpartition("-")[2])]


async def prepare_questions(
    http: aiohttp.ClientSession, engines: Sequence[str], count: int, timeout: float
) -> Questions:
    model = await _first_model(http, engines[0])

    async def ask_all(path: str, shift: int) -> list[Answer]:
        answers = [Answer(_question(path, model, index)) for index in range(count)]
        urls = [engines[(index + shift) % len(engines)] + path for index in range(count)]
        return await asyncio.gather(
            *(each.fetch(http, url, timeout) for each, url in zip(answers, urls, strict=True))
        )

    # A base model has no chat template.
    for path in _CHAT, _COMPLETIONS:
        first = await ask_all(path, 0)
        if not any(answer.failure for answer in first):
            break
    second = await ask_all(path, 1)
    for again, answer in zip(second, first, strict=True):
        verdict, problem = again.judge(answer, compare_text=False)
        if answer.failure or verdict is not Verdict.WHOLE:
            raise DrillError(f"An engine gave no whole answer, before any fault: {answer.failure or problem}")
    return Questions(path, second, [each.text for each in first] == [each.text for each in second])


def _question(path: str, model: str, index: int) -> Json:
    """Counting leaves few close calls for a GPU's rounding to turn. Each client has its own numbers."""
    start = 100 + 37 * index
    text = f"Go on counting, up to {start + 200}: {', '.join(str(start + step) for step in range(6))},"
    prompt = {"messages": [{"role": "user", "content": text}]} if path == _CHAT else {"prompt": text}
    stream = {"stream": True, "stream_options": {"include_usage": True}} if index % 4 != 3 else {}
    return {"model": model, **prompt, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, **stream}


async def _first_model(http: aiohttp.ClientSession, engine: str) -> str:
    try:
        async with http.get(f"{engine}/v1/models", timeout=_LISTING_TIMEOUT) as response:
            if response.status == 401:
                raise DrillError("The engine wants a key. Set LIFELINE_HEALTH__API_KEY to it.")
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        raise DrillError("The engine lists no model at /v1/models.") from None

"""Sampled requests through the official SDKs' stream helpers, which check the order of events.

Each returns what the SDK made of the whole stream, without the ids that differ from run to run.
"""

import re
from typing import Annotated, Literal

import anthropic
import openai
from pydantic import BaseModel, Field

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}
WEATHER = {"name": "weather", "parameters": PARAMETERS, "strict": False}
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
_MADE_UP = re.compile(r'"(id|call_id|signature|created|created_at)":[^,}]+')


class Day(BaseModel):
    sky: Literal["blue", "grey"]
    degrees: Annotated[int, Field(ge=-40, le=50)]


class Forecast(BaseModel):
    city: Annotated[str, Field(max_length=12)]
    days: Annotated[list[Day], Field(min_length=2, max_length=2)]
    is_certain: bool


class Clients:
    def __init__(self, url, model):
        options = {"api_key": "client-key", "max_retries": 0, "timeout": 900}
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, **options)
        self.model = model

    async def close(self):
        await self.openai.close()
        await self.anthropic.close()

    async def messages(self, headers, on_event):
        tools = [{"name": "weather", "input_schema": PARAMETERS}]
        async with self.anthropic.messages.stream(
            **self._ask("PLAY:trip", headers), max_tokens=200, tools=tools
        ) as stream:
            await _follow(stream, on_event)
            return _plain(await stream.get_final_message())

    async def responses(self, headers, on_event):
        async with self.openai.responses.stream(
            model=self.model,
            input="PLAY:trip",
            tools=[{"type": "function", **WEATHER}],
            extra_headers=headers,
        ) as stream:
            events = await _follow(stream, on_event)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return _plain(await stream.get_final_response())

    async def chat_with_tools(self, headers, on_event, **fields):
        """The helper takes only strict tools, for which vLLM would add a grammar."""
        tools = {"tools": [{"type": "function", "function": WEATHER}]}
        return _plain(await self._chat("PLAY:trip", headers, on_event, extra_body=tools, **fields))

    async def two_choices(self, headers, on_event):
        return await self.chat_with_tools(headers, on_event, n=2)

    async def hidden_reasoning(self, headers, on_event):
        whole = await self._chat("PLAY:plan", headers, on_event, extra_body={"include_reasoning": False})
        [choice] = whole.choices
        return (
            choice.message.content,
            getattr(choice.message, "reasoning", None),
            choice.finish_reason,
            whole.usage,
        )

    async def forecast(self, headers, on_event):
        """No two are alike, so it returns only the type."""
        whole = await self._chat(
            "The weather?", headers, on_event, response_format=Forecast, max_tokens=200, extra_body=NO_THOUGHT
        )
        return type(whole.choices[0].message.parsed)

    async def _chat(self, question, headers, on_event, **fields):
        async with self.openai.chat.completions.stream(
            **self._ask(question, headers), stream_options={"include_usage": True}, **fields
        ) as stream:
            await _follow(stream, on_event)
            return await stream.get_final_completion()

    def _ask(self, question, headers):
        return {
            "model": self.model,
            "messages": [{"role": "user", "content": question}],
            "extra_headers": headers,
        }


async def _follow(stream, on_event):
    events = []
    async for event in stream:
        events.append(event)
        on_event(len(events))
    return events


def _plain(whole):
    return _MADE_UP.sub("", whole.model_dump_json(exclude_none=True, warnings=False))

"""Create, fetch and cancel on /v1/responses, and the store behind them."""

import asyncio
from dataclasses import dataclass

from aiohttp import web

from proxy.sim.bodies import convert, invalid, read_json
from proxy.sim.dialects.answer import answer, collect
from proxy.sim.dialects.conversation import conversation_job
from proxy.sim.dialects.responses import ResponsesDialect, ResponsesParams
from proxy.sim.dialects.to_chat import from_items
from proxy.sim.engine import Engine
from proxy.sim.errors import ErrorInfo, GenerationFailed, Refused, json_response
from proxy.sim.generation import Generation, Job
from proxy.sim.text.tokenizer import Turn

_RESPONSES_KEPT = 256
_NO_STORE = (
    "This vLLM engine does not support `store=True` and therefore does not support the background mode."
)


@dataclass
class _Stored:
    response: ResponsesDialect
    turns: list[Turn]
    background: Generation | None = None


class ResponseRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stored: dict[str, _Stored] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def create(self, request: web.Request) -> web.StreamResponse:
        settings, era = self._engine.settings, self._engine.settings.era
        params = convert(await read_json(request, era), ResponsesParams, era)
        params.model = self._engine.models.resolve(params.model)
        if params.background and settings.no_store:
            raise Refused(ErrorInfo(_NO_STORE, "invalid_request_error", 400, "background"))
        turns = self._turns(params)
        _restate_as_chat(params)
        instructions = [Turn("system", params.instructions)] if params.instructions else []
        response_id = params.request_id or f"resp_{era.random_id()}"
        job = conversation_job(response_id, instructions + turns, params, settings)
        stored = _Stored(ResponsesDialect(job, params, settings), turns)
        if params.store and not settings.no_store:
            self._keep(response_id, stored)
        if params.stream or not params.background:
            return await answer(request, self._engine, job, stored.response, stream=params.stream)
        stored.background = Generation(self._engine, job)
        task = asyncio.create_task(_run_in_background(stored.response, stored.background, job))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return json_response(stored.response.snapshot())

    async def fetch(self, request: web.Request) -> web.Response:
        return json_response(self._find(request.match_info["id"]).response.snapshot())

    async def cancel(self, request: web.Request) -> web.Response:
        stored = self._find(request.match_info["id"])
        if not (stored.background and stored.response.is_open):
            message = "Cannot cancel a synchronous response."
            raise Refused(ErrorInfo(message, "invalid_request_error", 400, "response_id"))
        stored.background.abort()
        stored.response.status = "cancelled"
        return json_response(stored.response.snapshot())

    async def close(self, _: web.Application) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _turns(self, params: ResponsesParams) -> list[Turn]:
        era = self._engine.settings.era
        turns = []
        if params.previous_response_id:
            previous = self._find(params.previous_response_id)
            # Of its output only the text is kept, and of its input no system message.
            turns = [turn for turn in previous.turns if turn.role != "system"]
            turns += [Turn("assistant", text) for text in previous.response.texts()]
        items = [{"role": "user", "content": params.input}] if isinstance(params.input, str) else params.input
        turns += [message.turn() for message in from_items(items)]
        if not turns:
            raise invalid(era, "value_error", ("input",), "Input should hold a message", params.input)
        return turns

    def _keep(self, response_id: str, stored: _Stored) -> None:
        self._stored.pop(response_id, None)  # A replacement is the newest.
        self._stored[response_id] = stored
        if len(self._stored) > _RESPONSES_KEPT:
            del self._stored[next(iter(self._stored))]

    def _find(self, response_id: str) -> _Stored:
        if response_id not in self._stored:
            message = f"Response with id '{response_id}' not found."
            raise Refused(ErrorInfo(message, "invalid_request_error", 404, "response_id"))
        return self._stored[response_id]


def _restate_as_chat(params: ResponsesParams) -> None:
    params.n, params.max_tokens, params.stream_options = 1, params.max_output_tokens, None
    params.set_effort((params.reasoning or {}).get("effort"))
    match params.text:
        case {"format": {"type": kind} as wanted}:
            params.response_format = {"type": kind, "json_schema": wanted}
    match params.input:
        case [*_, {"role": "assistant", "status": "incomplete" | "in_progress"}]:
            params.continue_final_message, params.add_generation_prompt = True, False


async def _run_in_background(response: ResponsesDialect, generation: Generation, job: Job) -> None:
    try:
        with generation:
            response.whole(await collect(generation, job))
    except GenerationFailed as error:
        response.failed(error.failure)

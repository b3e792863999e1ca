"""Tokens that a delayed worker reads late do not show that their engine still lives."""

import asyncio

from proxy.policy.health import STALE_OUTPUT
from tests.harness.streams import RESPONSES
from tests.harness.waiting import eventually
from tests.processes.test_workers import await_serving, stream_on


async def test_another_workers_old_tokens_do_not_pass_an_aborted_response_as_whole(stage):
    engine = await stage.simulator("--token-delay", 0.05, "--exit-delay", 60)
    proxy = await stage.serve(engine, workers=2, hold={"grace": 0, "timeout": 0})
    delayed, _ = await await_serving(proxy, 2)
    other_stream = await stream_on(delayed, stage, proxy)
    delayed.suspend()
    body = {"model": "simulated", "input": "Hello", "stream": True, "ignore_eos": True}
    async with stage.http.post(proxy.url + RESPONSES, json=body | {"max_output_tokens": 400}) as response:
        await response.content.readuntil(b"output_text.delta")
        await engine.fault("abort-silent")
        await asyncio.sleep(3 * STALE_OUTPUT)  # A longer wait makes its tokens no less stale.
        delayed.resume()
        await eventually(lambda: proxy.written("backend suspect"))
        await asyncio.sleep(3 * STALE_OUTPUT)
        engine.child.kill()
        rest = await response.read()
    assert b"response.completed" not in rest
    assert b"event: error" in rest
    other_stream.close()

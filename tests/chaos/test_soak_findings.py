"""Faults that the soak found."""

import asyncio
import os
import threading
import time

import pytest
import uvloop

from proxy.apis.failures import Failure, FailureKind
from proxy.apis.routes import Task
from proxy.control.supervise.output import open_pipe
from proxy.link.lease import Lease
from proxy.policy.health import Liveness
from proxy.policy.state import State
from tests.forwarding.raw_http import ask, request
from tests.forwarding.scripted import answer
from tests.harness.fleets import count_traffic, managed_fleet
from tests.harness.waiting import eventually
from tests.routing.test_realtime import open_session, transcribe


async def test_an_embedding_does_not_vouch_for_an_engine_that_aborts_every_generation(stage):
    engine = await stage.simulator("--exit-delay", 600)
    proxy = await stage.serve(engine, health={"canary_interval": 0.2})
    await eventually(lambda: engine.stat("probes"))
    await proxy.await_features(1)
    async with stage.http.post(f"{proxy.url}/v1/embeddings", json={"input": "sea"}) as response:
        assert response.status == 200
    await engine.fault("abort")
    await proxy.await_state("dead", timeout=15)


async def test_an_aborted_embedding_is_asked_for_again(stage, engine):
    bodies = [b'{"data":[{"embedding":[0.5]},{"embedding":%s}]}' % each for each in (b"[]", b'""', b"[0.5]")]
    engine.script = lambda peer, _: peer.send(answer(bodies[len(engine.requests) - 1]))
    proxy = await stage.serve(engine, poison={"enabled": False})
    assert (await ask(proxy, request("/v1/embeddings"))).body == bodies[-1]


async def test_a_realtime_session_on_a_dead_engine_that_stays_up_gets_a_structured_error(stage):
    engine = await stage.simulator("--keep-alive-on-death")
    proxy = await stage.serve(engine)
    session = await open_session(proxy, "simulated")
    assert await transcribe(session)
    await engine.fault("die", after_tokens=0)
    await session.send_json({"type": "input_audio_buffer.append", "audio": "AAAA" * 2})
    error = await session.receive_json(timeout=30)
    assert error["code"] in ("engine_dead", "engine_error")
    assert "EngineCore" not in error["error"]
    assert (await session.receive(30)).type.name == "CLOSE"


def test_the_end_of_an_engines_output_closes_no_other_descriptor():
    """A second close would hit whatever a thread has opened since the first."""
    done = threading.Event()

    def use_files():
        while not done.is_set():
            os.close(os.open(os.devnull, os.O_RDONLY))

    async def end_outputs():
        thread = asyncio.get_running_loop().run_in_executor(None, use_files)
        try:
            for _ in range(2000):
                writing, _, reader = await open_pipe(print)
                os.close(writing)
                await reader.ended.wait()
        finally:
            done.set()
        await thread

    uvloop.run(end_outputs())


async def test_a_doubt_is_settled_by_sleep_although_a_canary_waits_inside_the_engine():
    """After the waking, that canary would finish and vouch for an answer that the sleep had aborted."""
    backend = managed_fleet().add("engine", "http://engine")
    backend.change_state(State.READY, "it serves")
    doubt = Failure(FailureKind.REJECTED, "an aborted response marked as completed")
    asking = asyncio.create_task(backend.rejection_was_death(doubt, was_running=True, timeout=60))
    await backend.needs_look.wait()
    await asyncio.sleep(0)
    backend.change_state(State.SLEEPING, "its metrics say so")
    assert not await asyncio.wait_for(asking, 5)


@pytest.mark.parametrize(("held_back", "expected"), [([True], None), ([False, True], Liveness.ALIVE)])
async def test_tokens_that_waited_for_a_slow_reader_do_not_vouch_for_the_engine(held_back, expected):
    """They would settle the doubt about a Responses stream that the engine aborted as it died."""
    backend = count_traffic(managed_fleet().add("engine", "http://engine"))
    doubted_at = time.monotonic() - 1
    for was_held_back in held_back:
        lease = Lease(backend, None, Task.GENERATE)
        lease.set_waiting(not was_held_back)
        lease.set_waiting(True)
        lease.record_progress()
    assert backend.liveness_since(doubted_at) is expected
    assert backend.evidence.progress_at > doubted_at  # It is no stall either.

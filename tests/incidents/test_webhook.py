"""The webhook, against a server on loopback."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from proxy.control.incidents.webhook import payload
from proxy.diagnose.incident import decode
from tests.harness.waiting import eventually
from tests.incidents.test_store import VERSION_1


@pytest.fixture
async def receiver(monkeypatch):
    """Gives its `answers` in turn: a status, or None for silence."""
    monkeypatch.setattr("proxy.control.incidents.webhook.PAUSES", (0, 0, 0))
    state = SimpleNamespace(answers=[], bodies=[])

    async def handle(request):
        state.bodies.append(await request.json())
        if (status := state.answers.pop(0)) is None:
            await asyncio.Event().wait()
        return web.Response(status=status, headers={"Location": "/SECRET"})

    app = web.Application()
    app.router.add_post("/SECRET", handle)
    async with TestServer(app) as server:
        state.url = str(server.make_url("/SECRET"))
        state.close = server.close
        yield state


@pytest.mark.parametrize(
    ("answers", "failures"), [([200], 0), ([500, 429, 204], 0), ([503] * 4, 1), ([404], 1), ([307], 1)]
)
async def test_only_passing_failures_are_retried_and_the_url_is_never_logged(
    receiver, open_scene, capfd, answers, failures
):
    receiver.answers += [*answers, 200]
    async with open_scene(webhook=receiver.url) as scene:
        scene.move("dead", "restarting", "starting", "dead")
        await scene.tracker.settle_and_save(None)
        scene.logs.show_engine_output("gpu-0", f"LIFELINE_INCIDENTS__WEBHOOK={receiver.url}")
        await eventually(lambda: not receiver.answers)

    kinds = [body["incident"]["kind"] for body in receiver.bodies]
    assert kinds == ["death"] * len(answers) + ["failed_start"]
    log = capfd.readouterr().err
    assert (log.count("webhook failed"), scene.recorder.webhook.failures) == (failures, failures)
    assert "SECRET" not in log


@pytest.mark.parametrize("listens", [True, False])
async def test_a_silent_or_absent_receiver_is_given_up(receiver, open_scene, capfd, monkeypatch, listens):
    monkeypatch.setattr("proxy.control.incidents.webhook.TIMEOUT", 0.05 if listens else 30)
    receiver.answers += [None] * 4
    if not listens:
        await receiver.close()
    async with open_scene(webhook=receiver.url) as scene:
        scene.move("dead")
        await scene.tracker.settle_and_save(None)
        await eventually(lambda: scene.recorder.webhook.failures)
    log = capfd.readouterr().err
    assert ("TimeoutError" if listens else "ClientConnectorError") in log
    assert "SECRET" not in log


@pytest.mark.parametrize("padding", range(5))
def test_log_text_stays_text_in_slack_and_fits(padding):
    incident = decode(VERSION_1)
    incident.backend = "<!here>"
    incident.evidence = ["<!channel> *bold*", "x" * padding + "&" * 3000]

    body = payload(incident)

    texts = [block["text"] for block in body["blocks"]]
    assert "<" not in json.dumps([body["text"], texts])
    assert all(text["type"] == "plain_text" and 0 < len(text["text"]) <= 3000 for text in texts)
    assert texts[-1]["text"].startswith("&lt;!channel&gt; *bold*")
    assert texts[-1]["text"].endswith("&amp;...")

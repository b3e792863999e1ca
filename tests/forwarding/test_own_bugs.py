"""A bug in Lifeline ends one request with `internal_error`, and is never charged to an engine."""

import asyncio
import sys

import pytest

from tests.forwarding.log_checks import assert_never_doubted
from tests.forwarding.raw_http import ask, chunk, connect, encode, request
from tests.forwarding.scripted import DONE, JSON, STREAM_HEAD, STREAMED, answer, event, sends, stream
from tests.forwarding.test_fast_route import open_stream, token
from tests.harness.processes import Proxy

INTERNAL_ERROR = b'"code":"internal_error"'


@pytest.fixture
def bug(tmp_path):
    (switch := tmp_path / "bug").touch()
    return switch


@pytest.fixture
async def serve_with_bugs(stage, bug):
    proxies = []

    async def serve(engine, **env):
        program = [sys.executable, "-m", "tests.forwarding.with_bugs", str(bug)]
        argv = [*program, "serve", "--backend", engine.url, "--port", "0", "--admin-port", "0"]
        proxies.append(proxy := stage.spawn(argv, Proxy, env=env, fork=True))
        await proxy.await_listening()
        await proxy.await_state("ready")
        return proxy

    yield serve
    for proxy in proxies:  # The stage fails a test whose processes log an internal error.
        proxy.kill()
        stage.children.remove(proxy)
        print(proxy.output[-6000:])


async def assert_only_lifeline_was_blamed(proxy, bugs):
    await proxy.await_metric("lifeline_requests_total", bugs, outcome="internal_error")
    await assert_never_doubted(proxy)
    assert len(await proxy.logs("internal error")) == bugs
    for name in ("retries_total", "backend_requests_in_flight", "answer_bytes"):
        assert await proxy.metric(f"lifeline_{name}") == 0


async def test_before_any_output(serve_with_bugs, engine, bug):
    proxy = await serve_with_bugs(engine, LIFELINE_STREAM__KEEPALIVE="0.5")
    by_close = encode("HTTP/1.1 200 OK", [JSON]) + b"{}"
    cases = [
        ("parser", b"{}", sends(answer())),
        ("answer", b"{}", sends(answer())),
        ("answer", b"{}", sends(by_close, close=True)),
        ("head", STREAMED, sends(stream(event("a")))),
        ("event", STREAMED, sends(stream(event("a")))),
        ("keep-alive", STREAMED, sends(b"")),
    ]
    for place, body, engine.script in cases:
        bug.write_text(place)
        got = await ask(proxy, request(body=body))
        assert (got.status, got.error["code"], got.error["attempts"]) == (500, "internal_error", []), place
    assert len(engine.requests) == len(cases)
    await assert_only_lifeline_was_blamed(proxy, len(cases))


async def test_in_mid_answer(serve_with_bugs, engine, bug):
    proxy = await serve_with_bugs(engine)
    cases = [("fast", chunk(token(6))), ("event", chunk(DONE)), ("end", chunk(b"")), ("record", None)]
    for place, data in cases:
        async with connect(proxy) as client:
            peer = await open_stream(engine, client)
            bug.write_text(place)
            await peer.send(data) if data else peer.writer.close()
            assert INTERNAL_ERROR in await client.read_chunk(), place
            assert await client.read_chunk() == b""

    peers = asyncio.Queue()

    async def begins_an_encoded_stream(peer, _request):
        await peer.send(STREAM_HEAD.replace(b"\r\n\r\n", b"\r\nContent-Encoding: br\r\n\r\n"))
        peers.put_nowait(peer)

    engine.script = begins_an_encoded_stream
    async with connect(proxy) as client:
        await client.send(request(body=STREAMED, version="1.0"))
        await client.read_head()
        bug.write_text("unread")
        await (await peers.get()).send(chunk(b"more"))
        with pytest.raises(ConnectionResetError):
            await client.reader.read()
    await assert_only_lifeline_was_blamed(proxy, len(cases) + 1)


async def test_in_a_realtime_session(stage, serve_with_bugs, bug):
    proxy = await serve_with_bugs(await stage.simulator())
    bug.write_text("realtime")
    async with stage.http.ws_connect(f"{proxy.url}/v1/realtime") as socket:
        assert (await socket.receive_json(timeout=30))["code"] == "internal_error"
    await assert_only_lifeline_was_blamed(proxy, 1)


async def test_in_another_lifeline_on_the_way(stage, serve_with_bugs, engine, bug):
    inner = await serve_with_bugs(engine)
    outer = await stage.serve(inner)
    await outer.await_features(1)

    async def answers_into_a_bug(peer, _request):
        engine.script = sends(answer())
        bug.write_text("end")
        await peer.send(STREAM_HEAD + chunk(b""))

    engine.script = answers_into_a_bug
    got = await ask(outer, request())
    assert (got.status, got.header("x-lifeline-attempts")) == (200, "2")
    await assert_never_doubted(outer)

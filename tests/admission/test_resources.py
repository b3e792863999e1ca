"""Memory, connections and descriptors, under clients that are many or slow."""

import asyncio
import resource

import pytest

from tests.failures.clients import HELLO, post
from tests.forwarding.raw_http import ask, connect, request
from tests.harness.processes import LIFELINE, Proxy
from tests.harness.streams import CHAT, hear


def head(length):
    return request(body=b"", headers=[("Content-Length", length)])


async def test_bodies_share_one_bound(stage):
    proxy = await stage.serve(await stage.simulator(), limits={"max_body": 1000, "max_total_bodies": 1500})
    async with connect(proxy) as silent, connect(proxy) as slow:
        await silent.send(head(1000))
        await slow.send(head(1000) + b" " * 900)
        await proxy.await_metric("lifeline_request_body_bytes", 900)
        refusal = await ask(proxy, head(700))
        assert (refusal.status, refusal.error["code"]) == (429, "overloaded")
        chunked = request(body=b"", headers=[("Transfer-Encoding", "chunked")]) + b"2bc\r\n" + b" " * 700
        assert "limits.max_total_bodies" in (await ask(proxy, chunked)).error["message"]
        assert (await post(proxy)).status == 200
    await proxy.await_metric("lifeline_request_body_bytes", 0)


async def test_a_dripping_upload_and_idle_connections_are_ended(stage):
    proxy = await stage.serve(await stage.simulator(), limits={"upload_timeout": 1, "idle_timeout": 1})

    async def drip():
        async with connect(proxy) as client:
            await client.send(head(10_000))
            reply = asyncio.create_task(client.read_message())
            while not (await asyncio.wait([reply], timeout=0.2))[0]:
                await client.send(b" ")
            assert reply.result().error["code"] == "request_timeout"

    async def idle_after(data):
        async with connect(proxy) as client:
            await client.send(data)
            await client.reader.read()

    async with asyncio.timeout(30):
        openings = (b"", b"POST /v1/chat/comp", request("/livez", b"", method="GET"))
        await asyncio.gather(drip(), *map(idle_after, openings))


async def test_the_limit_on_open_files_is_raised(stage):
    engine = await stage.simulator()
    serve = [*LIFELINE, "serve", "--backend", engine.url, "--port", "0", "--admin-port", "0"]
    proxy = stage.spawn(["sh", "-c", 'ulimit -Sn 200 && ulimit -Hn 900 && exec "$@"', "sh", *serve], Proxy)
    await proxy.await_listening()
    await proxy.await_features(1)
    for process in (proxy.control, *proxy.processes("worker")):
        assert process.rlimit(resource.RLIMIT_NOFILE) == (900, 900)


@pytest.mark.usefixtures("forked_engines")
async def test_out_of_descriptors_it_stays_up_and_blames_no_engine(stage):
    """As when the whole machine has none left, which no reserve can prevent."""
    proxy = await stage.run("--token-delay", 0.03, health={"canary_interval": 0.1}, workers=1)
    await proxy.await_features(1)
    (soft, hard), refusals = proxy.worker.rlimit(resource.RLIMIT_NOFILE), []

    def limit_to(count):
        for process in (proxy.control, proxy.worker):
            process.rlimit(resource.RLIMIT_NOFILE, (count, hard))

    async with connect(proxy) as early:

        async def exhaust(events):
            if events == 1:
                limit_to(3)
                refusals.append(await early.ask(request("/v1/responses", b'{"background": true}')))

        heard = await hear(
            stage.http, proxy, CHAT, HELLO | {"max_tokens": 60, "ignore_eos": True}, on_event=exhaust
        )
    assert (heard.error, heard.ends) == (None, 1)
    assert [refusal.error["code"] for refusal in refusals] == ["overloaded"]

    async with connect(proxy) as late:
        await late.send(request("/livez", b"", method="GET"))
        await proxy.await_output("connections wait to be accepted")
        limit_to(soft)
        assert (await late.read_message()).status == 200
    assert (await post(proxy)).status == 200
    assert await proxy.history("replica-0") == ["ready"]

"""Clients that fall behind under TLS, whose transport hides part of their backlog."""

import asyncio
import signal
import ssl
from contextlib import asynccontextmanager

from tests.access.test_tls import Authority
from tests.forwarding.raw_http import Peer, chunk, narrow_socket, request
from tests.forwarding.scripted import DONE, STREAM_HEAD, STREAMED, answer, event, sends
from tests.harness.waiting import DEADLINE

KIB = 1024


@asynccontextmanager
async def narrow_tls(proxy, authority):
    narrow = narrow_socket(proxy, 16 * KIB)
    streams = await asyncio.open_connection(sock=narrow, ssl=authority.client(), server_hostname="127.0.0.1")
    client = Peer(*streams)
    client.tcp = client.writer.transport._ssl_protocol._transport  # A paused TLS transport reads on.
    try:
        yield client
    finally:
        client.writer.transport.abort()


async def serve_tls(stage, engine, tmp_path, **settings):
    authority = Authority(tmp_path / "tls")
    proxy = await stage.serve(engine, tls=authority.issue("127.0.0.1"), ready=False, **settings)
    await proxy.logged("backend ready")
    return proxy, authority


async def test_a_tls_connection_still_streams_after_an_answer_that_was_read_late(stage, engine, tmp_path):
    proxy, authority = await serve_tls(stage, engine, tmp_path)
    peers = asyncio.Queue()

    async def script(peer, _request):
        peers.put_nowait(peer)

    engine.script = script
    async with narrow_tls(proxy, authority) as client:
        client.tcp.pause_reading()
        await client.send(request(body=STREAMED))
        peer = await peers.get()
        await peer.send(STREAM_HEAD + chunk(event("x" * 400 * KIB)) + chunk(DONE) + chunk(b""))
        await asyncio.sleep(0.5)  # The client's lateness is the subject here.
        client.tcp.resume_reading()
        assert (await client.read_message()).body.endswith(DONE)

        await client.send(request(body=STREAMED))
        peer = await peers.get()
        await peer.send(STREAM_HEAD)
        async with asyncio.timeout(DEADLINE):
            for number in range(10):
                await peer.send(chunk(event(str(number))))
                if not number:
                    await client.read_head()
                assert await client.read_chunk() == event(str(number))


async def test_a_drain_waits_for_a_tls_client_to_get_its_answer(stage, engine, tmp_path):
    proxy, authority = await serve_tls(stage, engine, tmp_path)
    body = b'{"a": "%s"}' % (b"x" * 600 * KIB)
    engine.script = sends(answer(body))
    async with narrow_tls(proxy, authority) as client:
        await client.send(request())
        head = await client.read_head()
        client.tcp.pause_reading()
        proxy.process.send_signal(signal.SIGTERM)
        await proxy.await_output('"in_flight":1')
        await asyncio.sleep(1)  # Long enough for an exit that did not wait.
        client.tcp.resume_reading()
        assert len(await client.read_body(head)) == len(body)


async def test_send_timeout_holds_under_tls(stage, engine, tmp_path):
    proxy, authority = await serve_tls(stage, engine, tmp_path, limits={"send_timeout": 1})
    engine.script = sends(answer(b"x" * 600 * KIB))
    async with narrow_tls(proxy, authority) as client:
        client.tcp.pause_reading()
        await client.send(request())
        await proxy.await_output('"outcome":"client_stalled"')


async def test_an_idle_tls_connection_is_closed_in_good_order(stage, engine, tmp_path):
    proxy, authority = await serve_tls(stage, engine, tmp_path, limits={"idle_timeout": 0.5})
    context = authority.client()
    context.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF

    def read_to_the_end():
        plain = narrow_socket(proxy, 16 * KIB)
        plain.settimeout(DEADLINE)
        with context.wrap_socket(plain, server_hostname="127.0.0.1", suppress_ragged_eofs=False) as client:
            client.sendall(request())
            return b"".join(iter(client.recv, b""))

    assert (await asyncio.to_thread(read_to_the_end)).endswith(b"{}")

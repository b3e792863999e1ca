"""A client's connection, whose plain requests Lifeline reads itself and whose others go to aiohttp."""

import asyncio
from urllib.parse import urlsplit

from tests.forwarding.raw_http import CHAT, Peer, ask, chunk, connect, narrow_socket, request
from tests.forwarding.scripted import DONE, STREAMED, answer, event, sends, stream
from tests.harness.waiting import eventually

KIB = 1024
CHUNKED = request(body=b"", headers=[("Transfer-Encoding", "chunked")]) + chunk(b"in chunks") + chunk(b"")


async def echo(peer, sent):
    await peer.send(answer(sent.body))


async def test_requests_are_answered_in_order_however_their_bytes_arrive(stage, engine):
    proxy, engine.script = await stage.serve(engine), echo
    bodies = [b"one", request(), b"x" * 200 * KIB, b"four"]
    plain = b"".join(request(body=body) for body in bodies)
    livez = request("/livez", b"", method="GET")
    for data, expected in [
        (plain, bodies),
        (plain + CHUNKED + plain, [*bodies, b"in chunks", *bodies]),
        (plain + livez + plain, [*bodies, b'{"status": "ok"}', *bodies]),
    ]:
        first = len(request(body=bodies[0]))
        for cut in (0, 10, first - 5, first - 3, first - 1, first, first + 10, 100 * KIB):
            async with connect(proxy) as client:
                await client.send(data[:cut])
                await ask(proxy, livez)  # By now Lifeline has read that much.
                client.writer.write(data[cut:])
                assert [(await client.read_message()).body for _ in expected] == expected


async def test_a_request_inherits_nothing_from_the_one_before(stage, engine):
    proxy = await stage.serve(engine)
    async with connect(proxy) as client:
        ids = set()
        for key, body in ("a", b"1"), ("a", b"22"), ("b", b"22"), (None, b"22"), (None, b""):
            got = await client.ask(request(body=body, headers=[("Authorization", key)] if key else []))
            sent = engine.requests[-1]
            assert (sent.header("authorization"), sent.body) == (key, body)
            assert sent.header("x-request-id") == got.header("x-request-id")
            ids.add(got.header("x-request-id"))
        assert len(ids) == 5
        assert (await client.ask(request(headers=[("Connection", "close")]))).header("connection") == "close"
        assert await client.reader.read() == b""


async def test_a_head_with_two_readings_reaches_no_engine(stage, engine):
    proxy = await stage.serve(engine)
    for data in (
        request(headers=[("Content-Length", 3)]),
        request(headers=[("Transfer-Encoding", "chunked")]),
        request(headers=[("X-A", "b\nContent-Length: 0")]),
        request().replace(b"Content-Length:", b"Content-Length :"),
        request().replace(b"Length: 2", b"Length: +2"),
        request(CHAT + " x"),
    ):
        async with connect(proxy) as client:
            assert (await client.ask(request())).status == 200
            engine.requests.clear()
            assert (await client.ask(data)).status == 400
            assert engine.requests == []


async def test_a_client_that_reads_nothing_loses_its_connection_whatever_the_answers_size(stage, engine):
    """One of these sizes leaves a rest that is too small to count as a backlog."""
    proxy, engine.script = await stage.serve(engine, limits={"send_timeout": 1, "idle_timeout": 1}), echo
    address, clients = urlsplit(proxy.url), []
    for size in range(32 * KIB, 512 * KIB, 32 * KIB):
        clients.append(client := Peer(*await asyncio.open_connection(sock=narrow_socket(proxy, 4 * KIB))))
        client.writer.transport.pause_reading()
        await client.send(request(body=b"x" * size))

    def has_let_go():
        sockets = proxy.worker.net_connections()
        return not any(each.raddr and each.laddr.port == address.port for each in sockets)

    await eventually(lambda: len(engine.requests) == len(clients))
    await eventually(has_let_go)
    for client in clients:
        client.writer.transport.abort()


async def test_a_long_pipeline_is_held_back(stage, engine):
    proxy = await stage.serve(engine)
    async with connect(proxy) as client:
        flood = request() * (32 * KIB * KIB // len(request()))
        client.writer.write(flood)
        for _ in range(400):
            assert (await client.read_message()).status == 200
        assert client.writer.transport.get_write_buffer_size() > len(flood) / 4


async def test_the_rest_of_an_unread_body_is_not_a_request(stage, engine):
    proxy, engine.script = await stage.serve(engine), sends(stream(event("a")))
    inner = request()
    async with connect(proxy) as client:
        assert (await client.ask(request("/ping", inner).removesuffix(inner))).status == 200
        await client.send(inner)
        assert await client.reader.read() == b""
    assert [each.target for each in engine.requests] == ["/ping"]


async def test_a_stream_reaches_a_client_that_names_a_later_version_of_http(stage, engine):
    proxy, engine.script = await stage.serve(engine), sends(stream(event("a")))
    got = await ask(proxy, request(body=STREAMED, version="2.0"))
    assert (got.status, got.body) == (200, event("a") + DONE)

"""Request bodies, and answers too large to keep."""

import asyncio
import gzip
import random

import pytest

from tests.forwarding.log_checks import assert_never_doubted
from tests.forwarding.raw_http import ask, chunk, connect, encode, request
from tests.forwarding.scripted import DONE, EVENTS, JSON, STREAM_HEAD, STREAMED, answer, event, sends

LIMIT = 300_000
CHUNKED = [("Transfer-Encoding", "chunked")]
CONTINUE = ("Expect", "100-continue")


def in_chunks(body):
    pieces = [body[start : start + 7001] for start in range(0, len(body), 7001)]
    return request(body=b"", headers=CHUNKED) + b"".join(map(chunk, [*pieces, b""]))


async def test_bodies_up_to_the_limit_pass_and_larger_ones_are_refused_early(stage, engine):
    proxy = await stage.serve(engine, limits={"max_body": LIMIT}, resume={"mode": "off"})
    full = random.Random(1).randbytes(LIMIT)
    for framed in (request(body=full), in_chunks(full)):
        assert (await ask(proxy, framed)).status == 200
        assert engine.requests[-1].body == full

    async with connect(proxy) as client:
        await client.send(request(body=b"", headers=[("Content-Length", 2), CONTINUE]))
        assert (await client.read_head()).status == 100
        assert (await client.ask(b"{}")).status == 200
        assert (engine.requests[-1].body, engine.requests[-1].header("expect")) == (b"{}", None)

    engine.requests.clear()
    for too_large in (
        request(body=full + b"x"),
        in_chunks(full + b"x"),
        request(body=full * 50),  # From a client that reads only once it has sent everything.
        # These three never end, so the refusal cannot have waited for the body.
        request(body=b"", headers=[("Content-Length", 10**12)]),
        request(body=b"", headers=[("Content-Length", LIMIT + 1), CONTINUE]),
        request(body=b"", headers=CHUNKED) + chunk(full) * 2,
    ):
        got = await ask(proxy, too_large)
        assert (got.status, got.error["code"]) == (413, "request_too_large")
        assert "limits.max_body" in got.error["message"]
    assert engine.requests == []

    refusal = b'{"error": {"message": "the engine says no", "code": 422}}'
    engine.script = sends(answer(refusal, 422))
    for body, headers in [
        (b"", []),
        (b'{"stream": tru', []),
        (b'{"stream": true, "a": "\xff\xfe"}', []),
        (b'{"stream": true, "a": NaN}', []),
        (b'["stream"]', []),
        (b"[" * 200_000, []),
        (b'{"a":' * 40_000 + b"1" + b"}" * 40_000, []),
        (b'{"stream":' + b"[" * 100_000 + b"]" * 100_000 + b"}", []),
        (b'{"tools": [1], "stream": 1e999}', []),
        (b'{"not": "gzip"}', [("Content-Encoding", "gzip")]),
    ]:
        for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
            got = await ask(proxy, request(path, body, [JSON, *headers]))
            sent = engine.requests[-1]
            assert (got.status, got.body) == (422, refusal), body[:30]
            assert (sent.body, sent.header("content-encoding")) == (body, "gzip" if headers else None)

    engine.requests.clear()
    for kind in ("application/json", "multipart/form-data; boundary=b"):
        headers = [("Content-Type", kind), ("Content-Encoding", "gzip")]
        got = await ask(proxy, request(body=gzip.compress(b" " * 20 * LIMIT), headers=headers))
        assert (got.status, got.error["code"], engine.requests) == (400, "bad_request", [])
    await assert_never_doubted(proxy)


async def test_a_body_of_64_mib_passes_by_default(stage, engine):
    proxy = await stage.serve(engine)
    body = b'{"prompt": "%s"}' % (b"x" * (64 * 2**20 - 14))
    assert len(body) == 64 * 2**20

    assert (await ask(proxy, request(body=body))).status == 200
    arrived_whole = [sent.body == body for sent in engine.requests]
    assert arrived_whole == [True]
    assert (await ask(proxy, request(body=b"", headers=[("Content-Length", len(body) + 1)]))).status == 413


async def test_an_upload_that_stalls_or_breaks_never_reaches_the_engine(stage, engine):
    proxy = await stage.serve(engine, limits={"upload_timeout": 0.3})
    got = await ask(proxy, request(body=b"12345")[:-1])
    assert (got.status, got.error["code"], got.header("connection")) == (408, "request_timeout", "close")

    assert (await ask(proxy, request(body=b"", headers=CHUNKED) + b"no size\r\n")).status == 400
    async with connect(proxy) as client:
        await client.send(request(body=b"", headers=[*CHUNKED, CONTINUE]) + chunk(b"12"))
        await client.read_head()
        got = await client.ask(b"no size\r\n")
        assert got.error["code"] in (
            "bad_request",
            "request_timeout",
        )  # aiohttp may keep the reason to itself.
    both = request(body=chunk(b""), headers=CHUNKED)
    assert (await ask(proxy, both)).status == 400

    async with connect(proxy) as client:
        await client.send(request(body=b"", headers=[("Content-Length", 5), CONTINUE]))
        await client.read_head()
        await client.send(b"12")
    await proxy.await_metric("lifeline_requests_in_flight", 0)
    assert engine.requests == []


async def test_an_answer_too_large_to_keep_is_passed_on_and_never_looks_whole_if_cut(stage, engine):
    proxy = await stage.serve(engine, limits={"max_answer_buffer": LIMIT}, retry={"max_attempts": 1})
    large = b'{"data": "%s"}' % (b"x" * 4 * LIMIT)
    engine.script = sends(answer(large))
    for version in ("1.1", "1.0"):
        assert (await ask(proxy, request(version=version))).body == large

    compressed = gzip.compress(event("a") + DONE)
    engine.script = sends(answer(compressed, headers=[EVENTS, ("Content-Encoding", "gzip")]))
    got = await ask(proxy, request(body=STREAMED))
    assert (got.header("content-encoding"), got.body) == ("gzip", compressed)

    begun = asyncio.Event()

    async def breaks_off(peer, _request):
        await peer.send(encode("HTTP/1.1 200 OK", [JSON, *CHUNKED]) + chunk(large[: 2 * LIMIT]))
        await begun.wait()
        peer.writer.close()

    engine.script = breaks_off
    for version in ("1.1", "1.0"):
        begun.clear()
        async with connect(proxy) as client:
            await client.send(request(version=version))
            head = await client.read_head()
            begun.set()
            with pytest.raises((asyncio.IncompleteReadError, ConnectionResetError)):
                await client.read_body(head)

    engine.script = sends(STREAM_HEAD + chunk(event("a")) + chunk(b"data: " + large))
    got = await ask(proxy, request(body=STREAMED))
    assert got.body.startswith(event("a") + b'data: {"error":')
    assert b"xxx" not in got.body

"""Targets, headers and methods, byte for byte."""

from types import SimpleNamespace

from tests.forwarding.log_checks import assert_never_doubted
from tests.forwarding.raw_http import CHAT, ask, connect, encode, request
from tests.forwarding.scripted import DONE, EVENTS, JSON, STREAM_HEAD, STREAMED, answer, event, sends
from tests.harness.waiting import eventually

END_TO_END = [
    ("X-Twice", "1"),
    ("x_under.score!", "a\tb,  c"),
    ("X-Twice", "2"),
    ("Set-Cookie", "a=1; Path=/"),
    ("Set-Cookie", "b=2"),
    ("X-Empty", ""),
    ("X-Utf-8", "灯".encode().decode("latin-1")),
    ("X-Long", "x" * 20_000),
]
HOP_BY_HOP = [
    ("Connection", "keep-alive, X-Private"),
    ("X-Private", "1"),
    ("Keep-Alive", "timeout=5"),
    ("Proxy-Authorization", "Basic eA=="),
    ("Proxy-Authenticate", "Basic"),
    ("Proxy-Connection", "keep-alive"),
    ("TE", "trailers"),
    ("Trailer", "X-Sum"),
    ("Upgrade", "h2c"),
]


def among(message, headers):
    names = {name.lower() for name, _ in headers}
    return [header for header in message.headers if header[0].lower() in names]


async def test_a_request_and_its_answer_pass_untouched(stage, engine):
    proxy = await stage.serve(engine, resume={"mode": "off"})
    target = f"{CHAT}?a=1&a=%2f%2F+b&&c=%zz;d=[]|&e=/../?"
    latin = [("X-Latin-1", "caf\xe9")]
    cases = [
        (b'{ "unknown":1.0e0,\n"unknown": "\\u00e9" }', JSON, b'{"new" : 1.50 }'),
        (b'{"stream":true , "unknown":[ ]}', EVENTS, b"id: 1\n" + event("a") + b": note\n\n" + DONE),
    ]
    for body, kind, reply in cases:
        engine.script = sends(answer(reply, headers=[kind, *END_TO_END, *HOP_BY_HOP, *latin]))
        got = await ask(proxy, request(target, body, [*END_TO_END, *HOP_BY_HOP, *latin]))
        sent = engine.requests[-1]

        assert (sent.target, sent.body, got.body) == (target, body, reply)
        assert among(sent, END_TO_END) == among(got, END_TO_END) == END_TO_END
        assert among(sent, HOP_BY_HOP) == among(got, HOP_BY_HOP) == []
        assert among(sent, latin) == latin
        assert got.header("x-latin-1").encode("latin-1") == "café".encode()  # aiohttp writes only UTF-8.
        assert sent.header("host") == engine.authority
        assert sent.header("x-request-id") == got.header("x-request-id")
        assert (got.header("x-lifeline-backend"), got.header("x-lifeline-attempts")) == ("backend-0", "1")

    engine.script = sends(answer(headers=[("X-Request-Id", "echo"), ("X-Lifeline-Backend", "inner")]))
    got = await ask(proxy, request(headers=[("X-Request-Id", "mine"), ("Accept-Encoding", "gzip")]))
    assert among(engine.requests[-1], [("Accept-Encoding", "")]) == [("Accept-Encoding", "identity")]
    assert engine.requests[-1].header("x-request-id") == "mine"
    assert [value for _, value in among(got, [("X-Request-Id", "")])] == ["mine"]
    assert got.header("x-lifeline-backend") == "backend-0"

    # Java's HTTP client offers this upgrade with each first request.
    offer = [("Connection", "Upgrade, HTTP2-Settings"), ("Upgrade", "h2c"), ("HTTP2-Settings", "AAMAAABk")]
    async with connect(proxy) as client:
        for _ in range(2):
            assert (await client.ask(request(body=b'{"a": 1}', headers=offer))).status == 200
            assert (engine.requests[-1].body, among(engine.requests[-1], offer)) == (b'{"a": 1}', [])


async def test_head_options_and_answers_without_a_body_keep_the_connection_in_step(stage, engine):
    proxy = await stage.serve(engine)
    async with connect(proxy) as client:

        async def head_of(method, reply, path="/openapi.json", body=b""):
            engine.script = sends(reply)
            await client.send(request(path, body, method=method))
            head = await client.read_head()
            assert head.first_line.startswith("HTTP/1.1 ")
            assert engine.requests[-1].method == method
            return head

        got = await head_of("HEAD", encode("HTTP/1.1 200 OK", [JSON, ("Content-Length", 1234)]))
        assert (got.status, got.header("content-length")) == (200, "1234")
        assert (await head_of("GET", encode("HTTP/1.1 304 Not Modified", []))).status == 304
        assert (await head_of("POST", encode("HTTP/1.1 204 No Content", []))).status == 204
        assert (await head_of("HEAD", STREAM_HEAD, "/v1/responses/resp_1", STREAMED)).status == 200
        preflight = answer(b"", headers=[("Access-Control-Allow-Origin", "*")])
        assert (await head_of("OPTIONS", preflight, CHAT)).header("access-control-allow-origin") == "*"

        engine.script = sends(answer(b"[1]"))
        await client.send(request() * 3)
        assert [(await client.read_message()).body for _ in range(3)] == [b"[1]"] * 3
    await assert_never_doubted(proxy)


async def test_the_probe_key_is_never_lent(stage, engine):
    proxy = await stage.serve(engine, health={"api_key": "probe-secret"})

    async def guarded(peer, sent):
        authorised = sent.header("authorization") in ("Bearer probe-secret", "Bearer client-secret")
        await peer.send(answer(b"vllm:guarded 1\n") if authorised else answer(status=401))

    engine.script = engine.own["/metrics"] = guarded
    own_key = [("Authorization", "Bearer client-secret")]
    for path in (CHAT, "/invocations", "/v1/models", "/health_generate", "/ping"):
        assert (await ask(proxy, request(path, STREAMED))).status == 401
        assert (await ask(proxy, request(path, headers=own_key))).status == 200
    assert {sent.header("authorization") for sent in engine.requests} == {None, "Bearer client-secret"}
    assert "Bearer probe-secret" in {sent.header("authorization") for sent in engine.own_requests}

    async def scraped(headers, port=proxy):
        got = await ask(port, request("/metrics", b"", headers, "GET"))
        assert got.status == 200
        return b"vllm:guarded" in got.body

    await eventually(lambda: scraped(own_key))
    assert not await scraped([])
    assert not await scraped([], SimpleNamespace(url=proxy.admin_url))
    assert not await scraped([("Authorization", "Bearer \xff")])

"""With client keys, a stored response is its maker's alone."""

import asyncio
import json

from tests.forwarding.conftest import start_engine  # noqa: F401
from tests.forwarding.raw_http import ask, chunk, encode, request
from tests.forwarding.scripted import JSON
from tests.harness.streams import RESPONSES, hear

KEYS = ["ann", "bob"]


async def send(proxy, key, method, path, body=None, encoding="utf-8"):
    data = (
        b"" if body is None else json.dumps({"input": "Hi", "max_output_tokens": 2} | body).encode(encoding)
    )
    got = await ask(proxy, request(path, data, [JSON, ("X-Api-Key", key), ("X-Request-Id", "same")], method))
    return got.status, json.loads(got.body)


async def every_use(proxy, key, name):
    """What each way to name a response gives, with that name left out."""
    path, later = f"{RESPONSES}/{name}", {"previous_response_id": name}
    answers = [
        await send(proxy, key, "GET", path),
        await send(proxy, key, "POST", f"{path}/cancel"),
        await send(proxy, key, "POST", RESPONSES, later),
        await send(proxy, key, "POST", RESPONSES, later | {"x": float("nan")}, "utf-16"),
        await send(proxy, key, "GET", f"/v1/%72esponses/%{ord(name[0]):x}{name[1:]}"),
        await send(proxy, key, "POST", "/v1/%72esponses", later),
    ]
    return [(status, json.dumps(body).replace(name, "ID")) for status, body in answers]


async def test_anothers_response_is_like_an_unknown_one_in_every_lifeline(stage):
    engines = await stage.simulators(2)
    proxy, stranger = await asyncio.gather(
        *(
            stage.serve(*engines, access={"keys": keys}, routes={"allow": ["/v1/*"]})
            for keys in (KEYS, KEYS[::-1])
        )
    )
    _, made = await send(proxy, "ann", "POST", RESPONSES, {})
    for asked in proxy, stranger:
        foreign = await every_use(asked, "bob", made["id"])
        assert foreign == await every_use(asked, "bob", "resp_unknown")
        assert {status for status, _ in foreign} == {404}
        assert await send(asked, "ann", "GET", f"{RESPONSES}/{made['id']}") == (200, made)
        assert (await send(asked, "ann", "POST", RESPONSES, {"previous_response_id": made["id"]}))[0] == 200

    chosen = [await send(proxy, key, "POST", RESPONSES, {"request_id": "mine", "input": key}) for key in KEYS]
    assert [body["id"] for _, body in chosen] == ["mine", "mine"]
    assert chosen[0] != chosen[1]
    assert [await send(stranger, key, "GET", f"{RESPONSES}/mine") for key in KEYS] == chosen


async def test_no_method_or_body_names_an_id_as_the_engine_knows_it(stage, start_engine):  # noqa: F811
    engine = await start_engine()
    proxy = await stage.serve(engine, access={"keys": KEYS}, routes={"allow": ["/v1/responses/*"]})
    await send(proxy, "ann", "POST", RESPONSES, {"request_id": "mine"})
    stored = json.loads(engine.requests.pop().body)["request_id"]
    for method, rest in ("GET", ""), ("DELETE", ""), ("GET", "/input_items?limit=1"), ("POST", "/cancel"):
        for key, name in ("ann", "mine"), ("bob", "mine"), ("bob", stored):
            await send(proxy, key, method, f"{RESPONSES}/{name}{rest}")
            assert (engine.requests.pop().target == f"{RESPONSES}/{stored}{rest}") == (key == "ann")

    too_deep = b'{"previous_response_id": "%s", "x": %s}' % (stored.encode(), b"[" * 10**5 + b"]" * 10**5)
    got = await ask(proxy, request(RESPONSES, too_deep, [("X-Api-Key", "bob")]))
    assert (got.status, engine.requests) == (400, [])


async def test_a_resumed_stream_keeps_its_id_and_its_owner(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines, access={"keys": ["client-key", "bob"]})
    session = await proxy.session_on("backend-0", {"authorization": "Bearer client-key"})
    await engines[0].fault("die", after_tokens=5)
    body = {"input": "Hi", "temperature": 0, "request_id": "mine"}
    heard = await hear(stage.http, proxy, RESPONSES, body, headers=session)
    assert await proxy.metric("lifeline_resumes_total", outcome="ok") == 1
    assert {event["response"]["id"] for event in heard.structure if "response" in event} == {"mine"}
    fetched = [await send(proxy, key, "GET", f"{RESPONSES}/mine") for key in ("client-key", "bob")]
    assert [status for status, _ in fetched] == [200, 404]


async def test_no_suffix_shows_wherever_an_answer_is_divided(stage, start_engine):  # noqa: F811
    engine = await start_engine()
    proxy = await stage.serve(engine, access={"keys": KEYS}, limits={"max_total_answers": "1MiB"})
    opening = b"x" * 700_000  # Too large to wait for its end.

    async def trickles(peer, sent):
        name = json.loads(sent.body)["request_id"].encode()
        await peer.send(encode("HTTP/1.1 200 OK", [JSON, ("Transfer-Encoding", "chunked")]) + chunk(opening))
        for byte in b'"%s" %s' % (name, name):
            await asyncio.sleep(0.002)
            await peer.send(chunk(bytes([byte])))
        await peer.send(chunk(b""))

    engine.script = trickles
    got = await ask(proxy, request(RESPONSES, b'{"request_id": "a.owner-1"}', [("X-Api-Key", "ann")]))
    assert got.header("transfer-encoding") == "chunked"
    assert got.body.removeprefix(opening) == b'"a.owner-1" a.owner-1'

"""Who may use the admin port."""

import asyncio

import aiohttp
import pytest

from proxy.control.admin.events import MAX_BACKLOG, MAX_READERS, Events
from proxy.control.admin.replies import RefusalError

STATUS, PAUSE, EVENTS = "/admin/v1/status", "/admin/v1/pause", "/admin/v1/events"
TOKEN = "first-admin-token"


def bearer(token=TOKEN):
    return {"Authorization": f"Bearer {token}"}


async def ask(proxy, path, headers=None, method=None):
    url = proxy.admin_url.replace("0.0.0.0", "127.0.0.1") + path
    async with proxy.http.request(
        method or ("POST" if path == PAUSE else "GET"), url, headers=headers
    ) as reply:
        assert not [name for name in reply.headers if name.lower().startswith("access-control-")]
        assert reply.headers["X-Frame-Options"] == "DENY"
        assert "frame-ancestors 'none'" in reply.headers["Content-Security-Policy"]
        return reply.status


async def test_other_origins_are_kept_out_and_tunnels_are_not(stage):
    proxy = await stage.serve(await stage.simulator())
    port = proxy.admin_url.rpartition(":")[2]
    foreign = [
        {"Origin": "https://other.invalid"},
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
        *(
            {"Host": f"{name}:{port}", "Origin": f"http://{name}:{port}", "Sec-Fetch-Site": "same-origin"}
            for name in ("rebound.invalid", "localhost.invalid", "127.0.0.1.invalid", "notlocalhost")
        ),
    ]
    for headers in foreign:
        assert [await ask(proxy, path, headers) for path in (STATUS, PAUSE, EVENTS)] == [403] * 3, headers
    assert await ask(proxy, PAUSE, {"Referer": "https://other.invalid/form"}) == 403
    assert await ask(proxy, PAUSE, foreign[0] | {"Access-Control-Request-Method": "POST"}, "OPTIONS") == 403
    assert await proxy.metric("lifeline_restarts_paused") == 0
    assert await proxy.logs("admin action") == []
    assert (await proxy.logs("admin request denied"))[0]["path"] == PAUSE

    for host in ("localhost:9999", "LOCALHOST", "[::1]:9999", "192.0.2.1:2222", "lifeline.localhost:1"):
        for headers in ({"Host": host}, {"Host": host, "Origin": f"http://{host}"}):
            assert [await ask(proxy, path, headers) for path in (STATUS, PAUSE)] == [200] * 2, headers


async def test_off_loopback_with_no_token_only_metrics_and_liveness_are_served(stage):
    proxy = await stage.serve(await stage.simulator(), admin_host="0.0.0.0", ready=False)
    assert [await ask(proxy, path) for path in ("/metrics", "/livez")] == [200] * 2
    for path in (STATUS, PAUSE, "/", "/health", "/readyz", "/admin/v1/openapi.json"):
        assert await ask(proxy, path) == await ask(proxy, path, bearer("")) == 403
    await proxy.await_output("LIFELINE_ADMIN_TOKEN")


@pytest.mark.parametrize(("host", "probes"), [("0.0.0.0", 401), ("127.0.0.1", 200)])
async def test_a_token_is_needed_once_it_is_set_and_can_be_changed(stage, tmp_path, host, probes):
    (file := tmp_path / "token").write_text(f"{TOKEN}\n")
    engine = await stage.simulator()
    proxy = await stage.serve(engine, admin_host=host, admin_token_file=str(file), ready=False)
    await proxy.logged("backend ready")
    assert [await ask(proxy, path) for path in ("/metrics", "/livez", "/readyz")] == [200, 200, probes]
    for wrong in ({}, bearer(""), bearer(TOKEN[:-1]), bearer("é"), {"Authorization": f"Basic {TOKEN}"}):
        assert [await ask(proxy, path, wrong) for path in (STATUS, PAUSE, EVENTS, "/x")] == [401] * 4
    assert await ask(proxy, STATUS, bearer() | {"Host": "lifeline.invalid"}) == 200
    assert await ask(proxy, PAUSE, bearer() | {"Origin": "https://other.invalid"}) == 403

    url = proxy.admin_url.replace("0.0.0.0", "127.0.0.1") + EVENTS
    async with stage.http.get(url, headers=bearer()) as stream:
        file.write_text("second-admin-token")
        with pytest.raises(aiohttp.ClientError):
            await asyncio.wait_for(stream.read(), 30)
    assert [await ask(proxy, STATUS, bearer(token)) for token in (TOKEN, "second-admin-token")] == [401, 200]
    assert "admin-token" not in await proxy.log_text()


async def test_readers_of_events_are_bounded_and_a_slow_one_is_dropped(aiohttp_raw_server, http):
    events, ended = Events(), []

    async def handle(request):
        try:
            return await events.stream(request, dict)
        except RefusalError as refusal:
            return refusal.reply()
        finally:
            ended.append(request.query["types"])

    url = (await aiohttp_raw_server(handle)).make_url("/")
    slow, quick = [await http.get(url.with_query(types=types)) for types in ("action", "action,state")]
    await quick.content.readuntil(b"\n\n")
    filler, sent = "x" * 50_000, 0
    while not ended:
        events.publish("action", filler)
        assert filler.encode() in await quick.content.readuntil(b"\n\n")
        sent += len(filler)
        assert sent < 64 * MAX_BACKLOG
    assert ended == ["action"]

    others = [await http.get(url.with_query(types="state")) for _ in range(MAX_READERS)]
    assert [response.status for response in others] == [200] * (MAX_READERS - 1) + [429]
    for response in (slow, quick, *others):
        response.close()

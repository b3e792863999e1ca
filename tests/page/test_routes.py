"""What the admin port serves for the page. tests/browser looks at the page itself."""

import json
import re
from itertools import product

from tests.failures.clients import post, route_of
from tests.harness.processes import LIFELINE, Proxy

TOKEN = "correct-horse-battery-staple"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


async def test_files_are_public_and_history_is_not_and_there_is_no_demo(stage, http):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines, env={"LIFELINE_ADMIN_TOKEN": TOKEN})

    async def fetch(path, method="GET", **options):
        async with http.request(method, proxy.admin_url + path, **options) as response:
            await response.read()
            return response

    async def history(since=0):
        return await (await fetch(f"/page/history?since={since}", headers=BEARER)).json()

    index = await fetch("/")
    assert "default-src 'none'" in index.headers["Content-Security-Policy"]
    wanted, seen = set(re.findall(r'(?:href|src)="page/(.+?)"', await index.text())), set()
    while wanted - seen:
        seen.add(name := min(wanted - seen))
        file = await fetch(f"/page/{name}")
        assert file.status == 200, name
        wanted |= set(re.findall(r'from "\./(.+?)"', await file.text()))
    assert {"main.js", "verdict.js", "base.css"} <= seen

    assert (await fetch("/page/history")).status == 401
    for since in "soon", "nan", "":
        assert (await fetch(f"/page/history?since={since}", headers=BEARER)).status == 400
    absent = "demo/answer", "demo/engines/backend-0/kill", "demo.css", "..%2Ffiles.py"
    for name, method in product(absent, ("GET", "POST", "PUT")):
        assert (await fetch(f"/page/{name}", method)).status == 401
        assert (await fetch(f"/page/{name}", method, headers=BEARER)).status == 404
    for path in "/", "/page/main.js", "/page/history":
        assert (await fetch(path, "POST")).status == 401
        assert (await fetch(path, "POST", headers=BEARER)).status == 405

    before = await history()
    body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "max_tokens": 5}
    # The same conversation again goes to the same engine.
    _, victim, _ = route_of(await post(proxy, body))
    [survivor] = {"backend-0", "backend-1"} - {victim}
    await engines[int(victim[-1])].fault("crash", after_tokens=0)
    await post(proxy, body)
    await proxy.await_state("dead", victim)
    assert len(await proxy.logged("request", 2)) == 2
    news = await history(before["now"])
    totals = {key: sum(step[key] for step in news["traffic"]) for key in ("finished", "saved", "lost")}
    assert totals == {"finished": 2, "saved": 1, "lost": 0}
    assert sum(step["first_token"][-1] for step in news["traffic"]) == 2
    assert [spell["state"] for spell in before["states"][survivor]] == ["starting", "ready"]
    assert (news["states"][victim][-1]["state"], news["states"][survivor]) == ("dead", [])


async def test_what_the_demos_own_buttons_break_is_not_held_against_its_answer(stage, http):
    demo = stage.spawn([*LIFELINE, "demo", "--port", "0", "--admin-port", "0"], Proxy, fork=True)
    await demo.await_listening()
    await demo.await_state("ready")
    presses, attempt, kind = ["crash"] * 3, 0, b""
    async with http.post(f"{demo.admin_url}/page/demo/answer", json={}) as answer:
        async for line in answer.content:
            kind = line if line.startswith(b"event:") else kind
            assert b"error" not in kind, await answer.content.readline()
            if line.startswith(b"data:") and (text := json.loads(line[5:]))["attempt"] > attempt:
                if not presses:
                    break
                attempt, url = text["attempt"], f"{demo.admin_url}/page/demo/engines/{text['backend']}"
                async with http.post(f"{url}/{presses.pop()}", json={}) as response:
                    assert response.status == 200
    assert await demo.metric("lifeline_engine_deaths_total") == 3

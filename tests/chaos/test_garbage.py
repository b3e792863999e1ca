"""The collector seldom runs, so a request in a reference cycle would keep its body for a long time."""

import json
import signal
import sys

from tests.forwarding.raw_http import ask, connect, request
from tests.harness.processes import Proxy
from tests.harness.streams import CHAT, hear

# Lifeline with its collector off. At a signal it names what only the collector could free.
WATCHED = """
import gc, runpy, signal
def report(*_):
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    kinds = {type(each) for each in gc.garbage if type(each).__module__.startswith("proxy.worker")}
    print("garbage:", *sorted(kind.__name__ for kind in kinds), ".", flush=True)
signal.signal(signal.SIGUSR1, report)
gc.disable()
runpy.run_module("proxy", run_name="__main__")
"""


async def test_requests_leave_no_cycles(stage):
    engine = await stage.simulator()
    arguments = ["serve", "--backend", engine.url, "--host", "127.0.0.1", "--port", "0", "--admin-port", "0"]
    proxy = stage.spawn([sys.executable, "-c", WATCHED, *arguments], Proxy)
    await proxy.await_listening()
    await proxy.await_features(1)
    body = {"model": "simulated", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30}
    assert (await hear(stage.http, proxy, CHAT, body)).error is None
    async with stage.http.post(proxy.url + CHAT, json=body) as response:
        assert response.status == 200
    assert (await ask(proxy, request("/sleep"))).status == 403
    endless = json.dumps(body | {"max_tokens": 2000, "ignore_eos": True, "stream": True}).encode()
    for version in ("1.1", "1.0"):  # Each server has one client that leaves.
        async with connect(proxy) as leaver:
            await leaver.send(request(body=endless, version=version))
            await leaver.reader.readexactly(3000)
    await proxy.await_metric("lifeline_requests_total", 5)
    proxy.process.send_signal(signal.SIGUSR1)
    assert (await proxy.await_output(r"garbage:(.*)\."))[1].split() == []

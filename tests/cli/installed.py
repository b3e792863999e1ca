"""Runs the demo of the Lifeline that is installed beside this interpreter, kills one of its engines, and
upgrades it in mid-stream to the wheel that the argument names.

`make check-wheel` runs this in a scratch environment, so it uses only the standard library.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

DEADLINE = 60
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CHAT = {"model": "simulated", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5}


def await_output(process, log, pattern):
    deadline = time.monotonic() + DEADLINE
    while not (match := re.search(pattern, log.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"never printed {pattern}:\n{log.read_text()}")
        time.sleep(0.05)
    return match


def chat(url, **fields):
    headers, body = {"Content-Type": "application/json"}, json.dumps(CHAT | fields).encode()
    return DIRECT.open(urllib.request.Request(f"{url}/v1/chat/completions", body, headers), timeout=DEADLINE)


def upgrade(lifeline, wheel, url, admin_url):
    def status():
        with DIRECT.open(f"{admin_url}admin/v1/status", timeout=DEADLINE) as response:
            return json.load(response)

    before = status()
    with chat(url, stream=True, max_tokens=600, ignore_eos=True) as stream:
        assert stream.readline().startswith(b"data:")
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", wheel]
        subprocess.run(install, check=True, timeout=DEADLINE)
        subprocess.run([lifeline, "upgrade", "--admin-url", admin_url], check=True, timeout=DEADLINE)
        after = status()
        rest = stream.read()
    assert rest.endswith(b"data: [DONE]\n\n")
    assert b'"error"' not in rest
    assert after["version"] == Path(wheel).name.split("-")[1] != before["version"]
    workers = {(each["version"], each["leaving"]) for each in after["processes"] if each["role"] == "worker"}
    assert workers == {(before["version"], True), (after["version"], False)}
    # Asked again, since a restart would first have waited for the stream.
    old, new = ([each["pid"] for each in shown["backends"]] for shown in (before, status()))
    assert old == new, (old, new)
    chat(url).close()


def main(log):
    lifeline = Path(sys.executable).with_name("lifeline")
    subprocess.run([lifeline, "--version"], check=True, timeout=DEADLINE)
    with log.open("wb") as output:
        argv = [lifeline, "demo", "--port", "0", "--admin-port", "0"]
        demo = subprocess.Popen(
            argv, stdout=output, stderr=output, env=os.environ | {"XDG_STATE_HOME": str(log.parent)}
        )
    try:
        url = await_output(demo, log, r"Lifeline is at (\S+),")[1]
        page = await_output(demo, log, r"Open (\S+) in a browser")[1]
        for path in "", "page/main.js", "page/demo.css":
            DIRECT.open(page + path, timeout=DEADLINE).close()
        os.kill(int(await_output(demo, log, r"kill -9 (\d+)\n")[1]), signal.SIGKILL)
        with chat(url) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 5
        await_output(demo, log, "outage_seconds")
        upgrade(lifeline, sys.argv[1], url, page)
        demo.terminate()
        assert demo.wait(DEADLINE) == 0
    except BaseException:
        print(log.read_text())
        raise
    finally:
        demo.kill()
    print("The installed Lifeline answered, restarted a killed engine, was upgraded and stopped cleanly.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory, "demo.log"))

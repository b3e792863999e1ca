"""Starts simulated engines as child processes, and talks to them over loopback."""

import contextlib
import http.client
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.harness.forks import Fork

DEADLINE = 20
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
PARSERS = ("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
STORY = [{"role": "system", "content": "Keep this secret."}, {"role": "user", "content": "Tell a story."}]


def wait_until(condition: Callable[[], object]):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def chat(**fields) -> dict:
    return {"model": "simulated", "messages": STORY, "temperature": 0, **fields}


@dataclass
class Answer:
    status: int
    reason: str
    headers: list[tuple[str, str]]
    body: bytes
    cut: bool

    @classmethod
    def read(cls, response: http.client.HTTPResponse) -> "Answer":
        try:
            body, cut = response.read(), False
        except http.client.IncompleteRead as error:
            body, cut = error.partial, True
        return cls(response.status, response.reason, response.getheaders(), body, cut)

    def json(self):
        return json.loads(self.body)

    def events(self) -> list[dict]:
        return [json.loads(data) for data in re.findall(rb"^data: (\{.*)", self.body, re.MULTILINE)]

    def choices(self) -> list[dict]:
        return [choice for event in self.events() for choice in event.get("choices", ())]

    def text(self, field: str = "content") -> str:
        """The text of a chat or completions stream."""
        return "".join(c["text"] if "text" in c else c["delta"].get(field) or "" for c in self.choices())

    def token_ids(self) -> list[int]:
        return [token for choice in self.choices() for token in choice.get("token_ids") or ()]


class Sim:
    def __init__(self, directory: Path, *flags: str, env: dict[str, str] | None = None) -> None:
        self._log = directory / "engine.log"
        self._connections: list[http.client.HTTPConnection] = []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        self._log.touch()
        argv = [sys.executable, "-m", "proxy.sim", "--port", "0", "--token-delay", "0", *flags]
        self.process = Fork(argv, self._log, inherited | (env or {}))

    @property
    def log(self) -> str:
        return self._log.read_text()

    @cached_property
    def port(self) -> int:
        return int(wait_until(lambda: re.search(r"https?://127.0.0.1:(\d+)\s", self.log))[1])

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def send(self, method: str, path: str, body=None, headers=None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE)
        self._connections.append(connection)
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, payload, {"Content-Type": "application/json", **(headers or {})})
        return connection

    def request(self, method: str, path: str, body=None, headers=None) -> Answer:
        with contextlib.closing(self.send(method, path, body, headers)) as connection:
            return Answer.read(connection.getresponse())

    def get(self, path: str) -> Answer:
        return self.request("GET", path)

    def post(self, path: str, body, headers=None) -> Answer:
        return self.request("POST", path, body, headers)

    def fault(self, fault: str, **options) -> None:
        assert self.post("/sim/fault", {"fault": fault, **options}).status == 200

    def stats(self) -> dict:
        return self.get("/sim/stats").json()

    def metric(self, name: str) -> float:
        return float(
            re.search(rf"^vllm:{name}\S* (\S+)$", self.get("/metrics").body.decode(), re.MULTILINE)[1]
        )

    def exit_code(self) -> int:
        return self.process.wait(DEADLINE)

    def stop(self) -> None:
        for connection in self._connections:
            connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

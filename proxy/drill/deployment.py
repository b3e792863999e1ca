"""`lifeline run` as a child of the drill, followed through its log."""

import asyncio
import os
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec

from proxy.config.values import LOOPBACK
from proxy.control.supervise.process import CannotStartError, EngineProcess
from proxy.drill.plan import WORKERS, DrillError, Plan
from proxy.drill.readers import Json

_POLL = 0.01
_STOP_TIMEOUT = 10
_LAST_LINES = 15


@dataclass
class Replica:
    pid: int = 0
    url: str = ""
    state: str = "starting"
    reason: str = ""
    changes: list[float] = field(default_factory=list)  # When it entered each state.
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=_LAST_LINES))


class Deployment:
    def __init__(self, plan: Plan) -> None:
        self.url = self._admin_url = ""
        self.pid = 0
        self.replicas: defaultdict[str, Replica] = defaultdict(Replica)
        self.rescued: set[str] = set()  # The ids of the requests that took more than one attempt.
        self._plan = plan
        self._error_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._exit: asyncio.Task[int | None] | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        plan = self._plan
        argv = [sys.executable, "-P", "-m", "proxy", "run", "--replicas", str(plan.replicas)]
        argv += ["--workers", str(WORKERS), "--host", LOOPBACK, "--port", "0", "--admin-port", "0"]
        argv += ["--", *plan.command]
        with tempfile.TemporaryDirectory(prefix="lifeline-drill-", ignore_cleanup_errors=True) as state_dir:
            try:
                # Under a keeper, so that the whole tree goes even if the drill gets a SIGKILL.
                process = await EngineProcess.start(
                    argv, plan.environment(os.environ, state_dir), None, self._read
                )
            except CannotStartError as error:
                raise DrillError(f"Lifeline did not start: {error}") from None
            self.pid, self._exit = process.pid, asyncio.create_task(process.wait())
            try:
                await self._await_start()
                yield
            finally:
                self._exit.cancel()
                await process.stop(0 if plan.is_simulated else _STOP_TIMEOUT)

    def is_ready(self) -> bool:
        return sum(replica.state == "ready" for replica in self.replicas.values()) == self._plan.replicas

    def has_exited(self) -> bool:
        return self._exit is not None and self._exit.done()

    async def until(self, condition: Callable[[], object]) -> bool:
        """Says whether it came true in time, and while Lifeline lived."""
        deadline = time.monotonic() + self._plan.timeout
        while not condition():
            if self.has_exited() or time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL)
        return True

    async def status(self, http: aiohttp.ClientSession) -> Json | None:
        """None if none came in time. It asks again if control ends under the question."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._plan.timeout):
                while not self.has_exited():
                    with suppress(aiohttp.ClientError):
                        async with http.get(f"{self._admin_url}/admin/v1/status") as response:
                            response.raise_for_status()
                            return msgspec.json.decode(await response.read(), type=Json)
                    await asyncio.sleep(_POLL)
        return None

    async def _await_start(self) -> None:
        def failed_replicas() -> list[tuple[str, Replica]]:
            return [
                (name, each)
                for name, each in self.replicas.items()
                if each.state in ("dead", "restarting", "failed")
            ]

        await self.until(lambda: (self.url and self.is_ready()) or failed_replicas())
        for name, replica in failed_replicas():
            raise DrillError("\n".join([f"{name} did not start: {replica.reason}", *replica.last_lines]))
        if self.has_exited():
            raise DrillError("\n".join(self._error_lines) or "Lifeline exited at its start.")
        if not self.is_ready():
            raise DrillError(f"The engines were not ready after {self._plan.timeout:.0f} s.")

    def _read(self, line: str) -> None:
        try:
            record = msgspec.json.decode(line, type=Json)
        except msgspec.DecodeError:
            self._error_lines.append(line.removeprefix("lifeline: "))
            return
        match record:
            case {"event": "listening", "url": url, "admin_url": admin_url}:
                self.url, self._admin_url = url, admin_url
            case {"event": "engine started", "backend": name, "pid": pid, "url": url}:
                self.replicas[name].pid, self.replicas[name].url = pid, url
            case {"event": "engine output", "backend": name, "line": text}:
                self.replicas[name].last_lines.append(f"[{name}] {text}")
            case {"event": "request", "request_id": request_id, "attempts": attempts} if attempts > 1:
                self.rescued.add(request_id)
            case {"backend": name, "state": state, "reason": reason}:
                replica = self.replicas[name]
                if replica.state != "dead":  # The restart that follows says nothing of the cause.
                    replica.reason = reason
                replica.state = state
                replica.changes.append(time.monotonic())

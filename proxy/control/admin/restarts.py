"""Every planned replacement of engines, for an operator or for new settings. None needs anyone to watch."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Literal

from proxy.control.admin.crew import Crew, counted, is_leaving
from proxy.control.admin.replacement import LOOK_EVERY, NewSettings, Replacement, StoppedError
from proxy.control.admin.replies import Code, RefusalError
from proxy.control.admin.shapes import Restart, RestartOrder, RestartStep, now
from proxy.engine.client import EngineClient
from proxy.link.backend import Backend
from proxy.policy.state import State
from proxy.runtime.isolation import contained
from proxy.runtime.logs import Logs

REMEMBERED = 32


@dataclass(eq=False, slots=True)
class _Run:
    report: Restart
    steps: dict[Backend, RestartStep]
    order: RestartOrder
    is_rolling: bool = True  # Lifeline chooses the backends and their turns.
    new_settings: NewSettings | None = None
    on_end: Callable[[Restart], None] = lambda _: None
    task: asyncio.Task[None] | None = None
    turn: Replacement | None = None


class Restarts:
    def __init__(
        self,
        crew: Crew,
        client: EngineClient,
        start_time: Callable[[Backend], float | None],
        on_progress: Callable[[], None],
        logs: Logs,
    ) -> None:
        self._crew = crew
        self._client = client
        self._start_time = start_time
        self._on_progress = on_progress
        self._logs = logs
        self._runs: dict[str, _Run] = {}  # Oldest first.
        self._tasks: asyncio.TaskGroup | None = None

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as self._tasks:
            try:
                await asyncio.Future()
            finally:
                self._tasks = None

    def recent(self) -> list[Restart]:
        reports = [run.report for run in self._runs.values()]
        ended = sorted(filter(lambda each: each.ended_at, reports), key=lambda each: each.ended_at or now())
        return [report for report in reports if report.ended_at is None] + ended[-1:]

    def has_ahead(self, backend: Backend) -> bool:
        return self._run_with(backend) is not None

    def find(self, name: str) -> Restart:
        if name not in self._runs:
            raise RefusalError(Code.NOT_FOUND, "No restart has that id.")
        return self._runs[name].report

    def cancel(self, name: str, detail: str = "The restart was cancelled.") -> Restart:
        """An engine that is already being replaced still starts, and still goes back if it fails to."""
        report, run = self.find(name), self._runs[name]
        if report.ended_at is None and run.task:
            if not (run.new_settings and any(step.state == "starting" for step in report.steps)):
                run.task.cancel()
            self._end(run, "cancelled", detail)
        return report

    def begin_one(self, backend: Backend, order: RestartOrder) -> Restart:
        self._crew.driven(backend)
        run = self._plan([backend], order)
        run.is_rolling = False
        return self._begin(run)

    def begin_all(self, order: RestartOrder) -> Restart:
        backends = self._crew.fleet.backends
        if not any(map(self._crew.supervisor_of, backends)):
            raise RefusalError(
                Code.NO_DRIVER, "Lifeline cannot restart any backend: none has a command or a driver."
            )
        run = self._plan(backends, order)
        for backend, step in run.steps.items():
            self._skip_if_unfit(backend, step)
        return self._begin(run)

    def begin_with(
        self,
        new_settings: NewSettings,
        backends: list[Backend],
        order: RestartOrder,
        on_end: Callable[[Restart], None],
    ) -> Restart:
        """It is not refused for another restart of these backends, but waits for it."""
        run = self._plan(backends, order)
        run.new_settings, run.on_end = new_settings, on_end
        return self._begin(run)

    def _plan(self, backends: list[Backend], order: RestartOrder) -> _Run:
        """Those that do not serve go first: they cost nothing, and then carry the others' load."""
        in_turn = sorted(backends, key=self._crew.fleet.ready().__contains__)
        steps = {backend: RestartStep(backend.name, "waiting", "") for backend in in_turn}
        return _Run(
            Restart(secrets.token_hex(4), "running", now(), None, "", [*steps.values()]), steps, order
        )

    def _skip_if_unfit(self, backend: Backend, step: RestartStep) -> None:
        if self._crew.supervisor_of(backend) is None and not is_leaving(backend):
            step.state, step.detail = "skipped", "it has no command and no driver"
        elif is_leaving(backend):
            step.state, step.detail = "skipped", "it is leaving the fleet"
        elif backend.state is State.SLEEPING:
            step.state, step.detail = "skipped", "it is asleep, and would come back awake"

    def _begin(self, run: _Run) -> Restart:
        if self._tasks is None or self._crew.is_stopping():
            raise RefusalError(Code.CONFLICT, "Lifeline is starting or stopping.")
        for backend in () if run.new_settings else run.steps:
            if other := self._run_with(backend):
                raise RefusalError(
                    Code.CONFLICT,
                    f"{backend.name} is part of restart {other.report.id}, which is under way. "
                    "Wait for it, or end it with `lifeline restart --cancel`.",
                )
        due = counted(sum(step.state == "waiting" for step in run.report.steps), "backend")
        run.report.detail = f"Restarting {due}{' with new settings' if run.new_settings else ''}."
        self._runs[run.report.id] = run
        for name in [name for name, each in self._runs.items() if each.report.ended_at][:-REMEMBERED]:
            del self._runs[name]
        run.task = self._tasks.create_task(self._see_through(run))
        return run.report

    async def _see_through(self, run: _Run) -> None:
        with contained():
            await self._carry_out(run)
        if run.report.ended_at is None:
            self._end(run, "failed", "The restart stopped at a bug in Lifeline. Its log has the details.")

    async def _carry_out(self, run: _Run) -> None:
        replaced: dict[Backend, int] = {}  # With the count of deaths at which each began to serve.
        for backend, step in run.steps.items():
            if len(run.steps) > 1 and not run.new_settings:
                self._skip_if_unfit(backend, step)
            if step.state != "waiting":
                continue
            try:
                await self._take_turn(run, backend, replaced)
            except (StoppedError, RefusalError) as error:
                if run.report.ended_at is None:
                    step.state, step.detail = "failed", self._logs.redact(str(error))
                    self._end(run, "failed", f"The restart stopped at {step.backend}: {step.detail}")
            if run.report.ended_at:
                return
        skipped = len(run.steps) - len(replaced)
        aside = f" and skipped {skipped}" if skipped else ""
        self._end(run, "done", f"Restarted {counted(len(replaced), 'backend')}{aside}.")

    async def _take_turn(self, run: _Run, backend: Backend, replaced: dict[Backend, int]) -> None:
        step, order = run.steps[backend], run.order
        while self._run_with(backend) is not run:  # The earlier one has deadlines.
            await self._crew.fleet.changed.wait(LOOK_EVERY)
        run.turn = turn = Replacement(self._crew, self._client, backend, step, run.new_settings)
        try:
            _check_still_serving(replaced)
            if run.is_rolling and not order.force:
                await turn.await_others()
                _check_still_serving(replaced)
            await turn.check(order)
            step.state, began = "draining", monotonic()
            self._on_progress()
            await turn.drain(order, self._start_time(backend))
            _check_still_serving(replaced)
            step.state = "starting"
            await turn.replace()
        finally:
            if run.turn is turn:  # Once cancelled, the backend may already be another restart's.
                turn.end()
        run.turn = None
        replaced[turn.backend] = turn.backend.deaths
        step.state, step.detail = "done", f"ready after {monotonic() - began:.1f}s"

    def _end(self, run: _Run, state: Literal["done", "failed", "cancelled"], detail: str) -> None:
        report, turn = run.report, run.turn
        report.state, report.ended_at, report.detail, run.turn = state, now(), detail, None
        if turn:
            turn.end()
        for step in report.steps:
            if step.state == "starting":
                step.state, step.detail = "skipped", "its new engine was not waited for"
            elif step.state in ("waiting", "draining"):
                step.state, step.detail = "skipped", "it was left as it was"
        tell = self._logs.log.error if state == "failed" else self._logs.log.info
        tell("operator's restart ended", restart=report.id, outcome=state, detail=detail)
        self._on_progress()
        run.on_end(report)

    def _run_with(self, backend: Backend) -> _Run | None:
        """The oldest that is not yet done with it."""
        for run in self._runs.values():
            step = run.steps.get(backend)
            if step and step.state in ("waiting", "draining", "starting"):
                return run
            if run.turn and run.turn.backend is backend:
                return run
        return None


def _check_still_serving(replaced: dict[Backend, int]) -> None:
    """Whatever killed one new engine would kill the rest."""
    for backend, deaths in replaced.items():
        if backend.deaths != deaths and not backend.ended_on_purpose:
            raise StoppedError(f"it was left running, since the new engine of {backend.name} has died.")

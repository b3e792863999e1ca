"""Follows the engine of one pod through the kubelet's restarts, and gathers the evidence of each death."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from structlog.typing import FilteringBoundLogger

from proxy.apis.failures import Failure, FailureKind
from proxy.config import Settings
from proxy.control.incidents.engine_run import OUTLIVED_AFTER
from proxy.control.kube.api import Api, ApiError
from proxy.control.kube.logs import LastLines
from proxy.control.kube.objects import Ending
from proxy.control.kube.pods import EnginePod
from proxy.control.supervise.output import EngineOutput
from proxy.control.supervise.witness import Witness
from proxy.link.backend import Backend, Change
from proxy.link.fleet import Fleet
from proxy.policy.evidence import NEVER, Evidence
from proxy.policy.restart import History, explain_failure, has_failed
from proxy.policy.state import DOWN, UP, State

EXIT_LAG = 4.0  # The kubelet looks at its containers once a second, and then has to report.
_KILLED = 128 + signal.SIGKILL


class PodEngine:
    def __init__(
        self,
        backend: Backend,
        pod: EnginePod,
        fleet: Fleet,
        api: Api,
        witness: Witness,
        settings: Settings,
        log: FilteringBoundLogger,
    ) -> None:
        self.backend = backend
        self.pod = pod
        self.died_at = NEVER
        self.has_answered = False  # Lifeline has reached it at some time, so the way there works.
        self._fleet = fleet
        self._api = api
        self._witness = witness
        self._settings = settings
        self._log = log
        self._history = History()
        self._serving: Evidence | None = None  # Of the present run, once it has served.
        self._is_hung = self._owes_examination = False
        # The latest exit that has been dealt with. One from before a run that goes on is no news.
        self._known_ending = pod.container.ending if pod.container.is_running else None
        self._has_exited = False  # The run that the backend's state speaks of.
        backend.has_sidecar |= pod.has_sidecar
        self.update(pod)

    @property
    def is_with_kubelet(self) -> bool:
        """Whether the kubelet is about to start the container, or has just done so."""
        return self._has_exited or self._has_new_ending() or not self.pod.container.is_running

    def update(self, pod: EnginePod) -> None:
        backend = self.backend
        if backend.state is State.STARTING and not self.pod.container.is_running:
            # The wait for a node and an image is no part of the start.
            backend.evidence.born_at = monotonic()
        self.pod, backend.url = pod, pod.url or backend.url
        self._note_prospects()
        backend.changed.fire()
        self._fleet.changed.fire()

    def on_change(self, change: Change) -> None:
        backend = self.backend
        if change.new is State.DEAD:
            self.died_at, self._is_hung = monotonic(), change.hung
            self.has_answered |= backend.evidence.must_generate
            backend.ended_on_purpose |= self.pod.is_leaving
            if not backend.has_sidecar:
                self._owes_examination = backend.is_examined = True
        elif change.new in UP:
            self.has_answered, self._has_exited, self._serving = True, False, backend.evidence
        elif change.new is State.STARTING:
            self._has_exited, self._serving = False, None
        self._note_prospects()

    async def run(self) -> None:
        """Until the backend has left the fleet. A sidecar knows more than the kubelet, and is left to it."""
        backend = self.backend
        while True:
            await backend.changed.until(self._has_work, None)
            if self._owes_examination:
                await self._examine()
            elif backend.state is State.DRAINING:
                return
            elif self._has_new_ending():
                await self._take_exit()
            elif self._is_replaced():
                if backend.state is State.DEAD:
                    backend.move(State.RESTARTING, "the kubelet is restarting its container")
                backend.move(State.STARTING, "the kubelet restarted its container")

    def _has_work(self) -> bool:
        backend = self.backend
        if self._owes_examination or backend.state is State.DRAINING:
            return True
        return not backend.has_sidecar and (self._has_new_ending() or self._is_replaced())

    def _is_still_down(self) -> bool:
        return self.backend.state in DOWN or self.backend.state is State.DRAINING

    def _has_new_ending(self) -> bool:
        return self.pod.container.ending not in (None, self._known_ending)

    def _is_replaced(self) -> bool:
        # Without `may_return`, the supervisor is in a call to its driver, and makes the next move itself.
        is_free = self.backend.state in DOWN and self.backend.may_return
        return is_free and self._has_exited and self.pod.container.is_running

    def _note_prospects(self) -> None:
        backend = self.backend
        self._has_exited |= backend.state in DOWN and not self.pod.container.is_running
        is_starting = backend.state is State.STARTING or not self.pod.container.is_running
        backend.is_awaited = is_starting or (self.is_with_kubelet and not backend.has_sidecar)

    async def _take_exit(self) -> None:
        """An exit that came before the probes had noticed a death, or long after."""
        backend, ending = self.backend, self.pod.container.ending
        assert ending is not None
        if backend.state in UP:
            # The news may be old, and the engine that answers now a new one. Probes decide.
            backend.report(Failure(FailureKind.DEAD, _describe(ending)))
            await backend.changed.until(lambda: backend.state is not State.SUSPECT, None)
            if backend.state in UP:
                self._known_ending = ending
        elif backend.state is State.STARTING:
            backend.move(State.DEAD, _describe(ending))
        else:
            self._record_exit(ending)

    async def _examine(self) -> None:
        backend, serving = self.backend, self._serving
        since = max(serving.progress_at, backend.serving_since) - OUTLIVED_AFTER if serving else None
        lines = LastLines(self._api, since, EngineOutput(backend, self._witness).take)
        reads_logs, ending = self._settings.kubernetes.logs, None
        try:
            if not self._has_new_ending():
                if reads_logs:
                    with self._doing_without_log():
                        await lines.read_current(self.pod)
                if not (self._is_hung or backend.condemned):
                    await backend.changed.until(self._has_more_to_tell, EXIT_LAG)
            ending = self.pod.container.ending if self._has_new_ending() else None
            if reads_logs and self._is_still_down() and (ending or not self._is_hung):
                with self._doing_without_log():
                    await (lines.read_ended(self.pod, ending) if ending else lines.read_current(self.pod))
            if ending and self._is_still_down():
                self._weigh(ending)
        finally:
            self._owes_examination = backend.is_examined = False
            backend.changed.fire()
        if self._is_still_down():
            await self._witness.before_kill(backend, None)
        if ending and self._is_still_down():
            self._record_exit(ending)
            self._count_exit(ending, has_served=serving is not None)

    def _has_more_to_tell(self) -> bool:
        return self._has_new_ending() or self.backend.state not in DOWN

    def _weigh(self, ending: Ending) -> None:
        """A SIGKILL is usually the OOM killer's. Here the kubelet says so, or else it was its own."""
        if ending.reason == "OOMKilled":
            self._witness.saw_line(self.backend, "Reason: OOMKilled")
        if ending.reason == "OOMKilled" or ending.exit_code != _KILLED:
            self._witness.saw_exit(self.backend, ending.exit_code)

    def _record_exit(self, ending: Ending) -> None:
        self._known_ending, self._has_exited = ending, True
        self._witness.saw_exit(self.backend, ending.exit_code)
        self._witness.note(self.backend, _describe(ending))

    def _count_exit(self, ending: Ending, *, has_served: bool) -> None:
        """In a crash loop, a client is better off with the cause than with a wait."""
        backend, history = self.backend, self._history
        history = History(ever_served=True) if has_served else history.after_failed_start(backend.diagnosis)
        self._history = history
        if backend.state is State.DEAD and has_failed(history, self._settings.restart):
            backend.move(State.FAILED, explain_failure(history, _describe(ending), backend.diagnosis))

    @contextmanager
    def _doing_without_log(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self._log.warning("cannot read the pod's log", reason=str(error))
            self._witness.note(self.backend, f"cannot read the pod's log: {error}")


def _describe(ending: Ending) -> str:
    reason = f" ({ending.reason[:64]})" if ending.reason not in ("", "Error", "Completed") else ""
    return f"its container exited with code {ending.exit_code}{reason}"

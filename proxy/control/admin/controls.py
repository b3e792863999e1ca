"""The actions that take effect at once. Each returns a sentence for the operator, and is safe to repeat."""

import asyncio
from datetime import datetime

from proxy.control.admin.advice import advice_while_spared
from proxy.control.admin.crew import Crew, counted, is_leaving
from proxy.control.admin.replies import Code, RefusalError
from proxy.control.admin.shapes import now
from proxy.link.backend import Backend, Drain
from proxy.link.fleet import Notice
from proxy.policy.state import DOWN, State


class Controls:
    def __init__(self, crew: Crew) -> None:
        self.paused_since: datetime | None = None
        self._crew = crew
        crew.fleet.subscribe_to_notices(self._on_notice)

    def drain(self, backend: Backend, timeout: float | None) -> str:
        crew, stood_alone = self._crew, self._crew.stands_alone(backend)
        if timeout is None and Drain.OPERATOR in backend.drains:
            return f"{backend.name} was already drained."
        timeout = crew.live.settings.routing.drain_timeout if timeout is None else timeout
        crew.fleet.drain(backend, Drain.OPERATOR, timeout)
        said = f"{backend.name} gets no new requests."
        if backend.leases:
            left = counted(len(backend.leases), "request")
            said += f" It still has {left}. After {timeout:g}s, those that safely can will move."
        if stood_alone:
            said += " No other backend is ready for its models, so their requests will fail."
        return said

    def undrain(self, backend: Backend) -> str:
        if is_leaving(backend):
            raise RefusalError(Code.CONFLICT, f"{backend.name} is leaving the fleet.")
        was_drained = Drain.OPERATOR in backend.drains
        if was_drained:
            backend.spare(self._crew.live.settings.health.startup_timeout)
        self._crew.fleet.undrain(backend, Drain.OPERATOR)
        what = "is no longer drained" if was_drained else "was not drained"
        said = f"{backend.name} {what}. It is {backend.shown_state}."
        if supervisor := self._crew.supervisor_of(backend):
            supervisor.reconsider()
            if backend.state is State.DEAD and backend.is_spared:
                said += f" {advice_while_spared(backend)}"
        return said

    def reset(self, backend: Backend) -> str:
        supervisor = self._crew.driven(backend)
        if backend.state not in DOWN and backend.state is not State.STARTING:
            message = f"{backend.name} is {backend.shown_state}, so there is no failure to reset."
            raise RefusalError(Code.CONFLICT, message)
        supervisor.record.forget_failures()
        if backend.state in DOWN:
            supervisor.order_restart("an operator reset it")
        return f"The failed starts of {backend.name} are forgotten, and it is starting."

    def pause(self) -> str:
        self._set_pause(self.paused_since or now())
        return "Automatic restarts are paused. An engine that dies stays down until `lifeline resume`."

    def resume(self) -> str:
        was_paused = self.paused_since is not None
        self._set_pause(None)
        return "Automatic restarts are on again." if was_paused else "Automatic restarts were not paused."

    def _set_pause(self, since: datetime | None) -> None:
        self.paused_since = since
        for backend in self._crew.fleet.backends:
            self._apply_pause(backend)

    def _apply_pause(self, backend: Backend) -> None:
        if supervisor := self._crew.supervisor_of(backend):
            backend.restarts_paused = self.paused_since is not None
            supervisor.reconsider()

    def _on_notice(self, backend: Backend, notice: Notice) -> None:
        if notice is Notice.JOINED and self.paused_since:
            asyncio.get_running_loop().call_soon(self._apply_pause, backend)  # It has no supervisor yet.

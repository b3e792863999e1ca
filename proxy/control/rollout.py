"""Has children whose settings have changed restarted, and remembers the settings that did not work."""

from dataclasses import replace

from pydantic import SecretStr

from proxy.control.admin.crew import is_leaving
from proxy.control.admin.replies import RefusalError
from proxy.control.admin.restarts import Restarts
from proxy.control.admin.shapes import Restart, RestartOrder
from proxy.control.fleet.reconciler import Entry, Reconciler, entry_of
from proxy.control.fleet.roster import Member, Roster
from proxy.control.reloading import Reloader
from proxy.control.supervise.track_record import TrackRecord
from proxy.link.backend import Backend
from proxy.policy.evidence import NEVER


class Rollout:
    def __init__(self, lineup: Reconciler, roster: Roster, restarts: Restarts, reloader: Reloader) -> None:
        self.restart: str | None = None  # The id of the one under way.
        self._lineup = lineup
        self._roster = roster
        self._restarts = restarts
        self._reloader = reloader
        self._planned: dict[Member, Entry] = {}  # What that restart has yet to apply.
        # Each try takes a working engine down, so a renewed certificate must not bring on another.
        self._given_up: list[Entry] = []
        self._order = RestartOrder()
        lineup.on_outdated = self._review

    def ask(self, order: RestartOrder) -> None:
        """An operator's own reload, which tries again what was given up."""
        self._order = order
        if self.restart is None:
            self._given_up = []

    def apply(self, backend: Backend) -> Backend:
        """A reload that changes the plan cancels the restart, so its backends are all in the plan."""
        child = self._roster.members[backend]
        return self._replace(child, self._planned.pop(child)).backend

    def roll_back(self, backend: Backend) -> Backend | None:
        child = self._roster.members.get(backend)
        if child is None or is_leaving(backend) or not _record(child).can_roll_back:
            return None
        last = child.last_served
        assert last is not None
        child.log.error("the new command did not start; going back to the last one that served")
        self._given_up.append(entry_of(child))
        # Its key file may no longer be among those that are read.
        key = SecretStr(last.given_key) if last.given_key else None
        engine = last.settings.model_copy(update={"api_key": key, "api_key_file": None})
        restored = self._replace(child, replace(entry_of(last), engine=engine))
        _record(restored).carry_on(_record(last))
        self._lineup.reconcile()
        return restored.backend

    def _replace(self, child: Member, entry: Entry) -> Member:
        successor = self._lineup.replace(child, entry)
        last = child if child.backend.serving_since > NEVER else child.last_served
        successor.last_served, child.last_served = last, None
        _record(successor).can_roll_back = last is not None and not entry.is_like(entry_of(last))
        return successor

    def _review(self, outdated: dict[Member, Entry]) -> bool:
        order, self._order = self._order, RestartOrder()
        stuck = {child: entry for child, entry in outdated.items() if any(map(entry.is_like, self._given_up))}
        self._given_up = list(stuck.values())
        self._reloader.outdated = [child.backend.name for child in stuck]
        due = {child: entry for child, entry in outdated.items() if child not in stuck}
        is_planned = due.keys() == self._planned.keys() and all(
            entry.is_like(self._planned[child]) for child, entry in due.items()
        )
        self._planned = due
        if not is_planned or (due and order != RestartOrder()):
            self._begin(order)
        return self.restart is not None

    def _begin(self, order: RestartOrder) -> None:
        earlier, self.restart = self.restart, None
        if earlier:
            self._restarts.cancel(earlier, "A later reload has taken the place of this restart.")
        if backends := [child.backend for child in self._planned]:
            try:
                self.restart = self._restarts.begin_with(self, backends, order, self._on_end).id
            except RefusalError:  # Lifeline is starting, and looks again once it runs. Or it is stopping.
                self._planned = {}

    def _on_end(self, restart: Restart) -> None:
        if restart.id == self.restart:
            self._given_up += self._planned.values()
            self.restart, self._planned = None, {}
            self._lineup.reconcile()


def _record(child: Member) -> TrackRecord:
    assert child.supervisor is not None
    return child.supervisor.record

"""Keeps the roster equal to the backends that the settings list, and to what their DNS names resolve to."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, product
from urllib.parse import urlsplit

from structlog.typing import FilteringBoundLogger

from proxy.config import BackendSettings, Live, Settings
from proxy.control.fleet.dns import Resolve, UnresolvedError, resolve
from proxy.control.fleet.roster import Member, Roster
from proxy.control.supervise.preflight import check_runnable
from proxy.link.backend import Drain
from proxy.link.fleet import Fleet
from proxy.policy.state import State
from proxy.runtime.notifier import Notifier

# These change under a running engine. A change to any other key replaces the backend.
_ADJUSTABLE = {"api_key", "api_key_file", "weight", "max_concurrent", "models"}


@dataclass(frozen=True, slots=True)
class Entry:
    """A backend as the settings want it."""

    identity: str
    name: str
    engine: BackendSettings

    def is_like(self, other: "Entry") -> bool:
        return self.identity == other.identity and _is_same_engine(self.engine, other.engine)


class Reconciler:
    def __init__(
        self, live: Live, fleet: Fleet, roster: Roster, log: FilteringBoundLogger, lookup: Resolve = resolve
    ) -> None:
        # Given the children whose settings have changed. It says whether any is being replaced.
        self.on_outdated: Callable[[dict[Member, Entry]], bool] = lambda _: False
        self._live = live
        self._fleet = fleet
        self._roster = roster
        self._log = log
        self._lookup = lookup
        self._members: dict[str, Member] = {}  # By identity (see `_wanted`), in the settings' order.
        self._addresses: dict[str, list[str]] = {}  # The last good answer for each name.
        self._complaints: dict[str, str] = {}
        self._reloaded = Notifier()

    def apply_new_settings(self) -> None:
        # The engines behind a new name may have the models of those that leave.
        self.reconcile(forget_models=self._names() <= self._addresses.keys())
        self._reloaded.fire()

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            settings = self._live.settings
            await self.resolve_names()
            if settings is self._live.settings:
                await self._reloaded.wait(settings.routing.refresh_interval)

    async def resolve_names(self) -> None:
        names = self._names()
        await asyncio.gather(*map(self._resolve, names))
        self._addresses = {name: found for name, found in self._addresses.items() if name in names}
        self.reconcile()

    def reconcile(self, *, forget_models: bool = False) -> None:
        """A child whose settings have changed is left running, and reported to `on_outdated`."""
        wanted, outdated = self._wanted(), {}
        self._follow_renames(wanted)
        drained = [member for member in self._members.values() if Drain.OPERATOR in member.backend.drains]
        for identity in [identity for identity in self._members if identity not in wanted]:
            self._members[identity].backend.is_missed = not forget_models
            self._dismiss(identity)
        for identity, member in list(self._members.items()):
            entry = wanted[identity]
            if entry.is_like(entry_of(member)):
                self._roster.configure(member, entry.engine)
            elif member.backend.supervised:
                outdated[member] = entry
            else:
                self._dismiss(identity)
                self._members[identity] = self._join(entry, member.replica, is_drained=member in drained)
        is_replacing = self.on_outdated(outdated)
        for identity, entry in wanted.items():
            # A new child may need GPUs that an outdated one has yet to give up.
            if identity not in self._members and not (is_replacing and entry.engine.command):
                is_drained = any(_takes_place_of(old.settings, entry.engine) for old in drained)
                self._members[identity] = self._join(entry, self._free_replica(), is_drained=is_drained)
        self._members = {
            identity: self._members[identity] for identity in wanted if identity in self._members
        }

    def replace(self, child: Member, entry: Entry) -> Member:
        """Stops its engine at once. The successor starts when that is gone."""
        [identity] = [identity for identity, member in self._members.items() if member is child]
        backend = child.backend
        if any(
            each is not child and each.backend.identity == entry.identity for each in self._members.values()
        ):
            entry = Entry(backend.identity, backend.identity, entry.engine)  # Another has taken its old name.
        # A new name with a new command may well be another model.
        backend.is_missed = (
            backend.identity == entry.identity or child.settings.command == entry.engine.command
        )
        self._roster.dismiss_at_once(child, "its engine is being replaced")
        self._members[identity] = self._join(
            entry, child.replica, is_drained=Drain.OPERATOR in backend.drains
        )
        return self._members[identity]

    def _names(self) -> set[str]:
        return {engine.dns for engine in self._live.settings.backends if engine.dns}

    async def _resolve(self, url: str) -> None:
        try:
            self._addresses[url] = await self._lookup(url)
        except UnresolvedError as error:
            # A headless Service has no records while its pods are unready. Probes know better.
            if self._complaints.get(url) != str(error):
                self._log.warning("cannot resolve; keeping the last addresses", dns=url, reason=str(error))
            self._complaints[url] = str(error)
        else:
            self._complaints.pop(url, None)

    def _wanted(self) -> dict[str, Entry]:
        """An engine that exists is known by its address, so that editing the list disturbs no other."""
        wanted: dict[str, Entry] = {}
        for name, engine in self._named():
            if engine.dns is None:
                identity = name if engine.command else str(engine.url)
                wanted[identity] = Entry(identity, name, engine)
                continue
            for url in self._addresses.get(engine.dns, ()):
                # Clients see names, and must not see addresses.
                own_name = f"{name}-{hashlib.sha256(url.encode()).hexdigest()[:6]}"
                wanted.setdefault(url, Entry(url, own_name, engine.model_copy(update={"url": url})))
        return wanted

    def _named(self) -> list[tuple[str, BackendSettings]]:
        """A child with no name of its own keeps the one that it has, wherever its entry moves in the list."""
        listed = self._live.settings.named_backends()
        unnamed = [name for name, engine in listed.items() if engine.command and not engine.name]
        given = listed.keys() - unnamed
        running = {
            member.backend.identity: member.settings
            for member in self._members.values()
            if member.backend.supervised and member.backend.identity not in given
        }
        names: dict[str, str] = {}
        for place, name in sorted(product(unnamed, running), key=lambda pair: pair[0] != pair[1]):
            if place not in names and name in running and _is_same_engine(running[name], listed[place]):
                names[place] = name
                del running[name]
        kept = set(names.values())
        taken = kept | (listed.keys() - names.keys())
        spare = (free for index in count() if (free := f"replica-{index}") not in taken)
        return [
            (names.get(place) or (next(spare) if place in kept else place), engine)
            for place, engine in listed.items()
        ]

    def _follow_renames(self, wanted: dict[str, Entry]) -> None:
        """Files each child whose name has gone under the new name whose settings are most like its own."""
        members = self._members = {member.backend.identity: member for member in self._members.values()}
        gone = [old for old, member in members.items() if member.backend.supervised and old not in wanted]
        come = [new for new, entry in wanted.items() if entry.engine.command and new not in members]
        pairs = product(gone, come)
        for old, new in sorted(pairs, key=lambda pair: _differences(members[pair[0]], wanted[pair[1]])):
            if old in members and new not in members:
                members[new] = members.pop(old)

    def _free_replica(self) -> int:
        """That of an engine that is leaving will do, since no child starts before it is gone."""
        taken = {member.replica for member in self._members.values() if member.backend.supervised}
        return next(number for number in count() if number not in taken)

    def _dismiss(self, identity: str) -> None:
        self._roster.dismiss(self._members.pop(identity), self._live.settings.routing.drain_timeout)

    def _join(self, entry: Entry, replica: int, *, is_drained: bool) -> Member:
        name, engine = entry.name, entry.engine
        taken = {
            each.backend.name for each in self._members.values() if Drain.LEAVING not in each.backend.drains
        }
        if name in taken and engine.name is None:
            taken |= {other.name for other in self._wanted().values()}
            name = next(free for index in count() if (free := f"backend-{index}") not in taken)
        member = self._roster.join(name, engine, replica=replica)
        member.backend.identity = entry.identity
        member.backend.server_name = engine.dns and urlsplit(engine.dns).hostname
        if is_drained:
            self._fleet.drain(member.backend, Drain.OPERATOR, 0)
        if engine.command:
            member.successor_of = [
                other
                for other in self._roster.members.values()
                if other.backend.supervised
                and (Drain.LEAVING in other.backend.drains or other.backend.state is State.DRAINING)
            ]
        return member


def entry_of(member: Member) -> Entry:
    """The one that it runs with."""
    return Entry(member.backend.identity, member.backend.identity, member.settings)


def check_new_commands(old: Settings, new: Settings) -> None:
    """Blocks. Raises ConfigError, so that no engine is stopped for one that cannot be run."""
    in_force = old.named_backends()
    for name, engine in new.named_backends().items():
        if engine.command and not (name in in_force and _is_same_engine(in_force[name], engine)):
            check_runnable(name, engine)


def _differences(child: Member, entry: Entry) -> list[bool]:
    """The port and the variables come first, since they say which GPUs an engine takes."""
    keys = ("url", "env", "command", "cwd")
    return [getattr(child.settings, key) != getattr(entry.engine, key) for key in keys]


def _takes_place_of(old: BackendSettings, new: BackendSettings) -> bool:
    """To an operator, a backend is the same one while it keeps its address or the name that they gave it."""
    keeps_name = new.name is not None and new.name == old.name and not new.dns
    return keeps_name or (new.url is not None and new.url == old.url)


def _is_same_engine(old: BackendSettings, new: BackendSettings) -> bool:
    return old.model_dump(exclude=_ADJUSTABLE) == new.model_dump(exclude=_ADJUSTABLE)

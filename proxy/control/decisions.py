"""Keeps the quarantine and the fallbacks in force across a stop and a start of Lifeline."""

import asyncio
import errno
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path

from proxy.control import stored_forms
from proxy.control.fleet.fleet import ManagedFleet
from proxy.control.fleet.replicas import Replicas
from proxy.diagnose.decision_file import DecisionFile, Stored, UnreadableError, digest
from proxy.link.backend import Change
from proxy.link.fleet import Fleet
from proxy.link.member import Member
from proxy.link.quarantine import Quarantine
from proxy.link.root import Root
from proxy.policy.state import State
from proxy.runtime.notifier import Notifier
from proxy.runtime.threads import in_thread

DISK_TIMEOUT = 2.0
_CLAIM = "decisions-claim"


class Decisions:
    def __init__(
        self,
        member: Member,
        state_dir: Path | None,
        fleet: ManagedFleet,
        replicas: Replicas,
        quarantine: Quarantine,
    ) -> None:
        self._live, self._log, self._is_first = member.live, member.logs.log, member.root.is_first
        self._replicas, self._quarantine = replicas, quarantine
        self._file = DecisionFile(state_dir, _owner(member.root, state_dir)) if state_dir else None
        self._on_disk: Stored | None = None  # None if that is not known.
        self._may_save = self._is_due = self._is_writing = self._is_failing = False
        self._written = Notifier()
        quarantine.subscribe(self._save_soon)
        fleet.subscribe(lambda _: self._save_soon())  # Fallbacks change at a death, and once it serves.
        fleet.subscribe_to_notices(lambda *_: self._save_soon())

    async def restore(self) -> None:
        """After the first backends are added, and before any engine starts."""
        settings, offered = self._live.settings, self._live.settings.restart.fallbacks
        if not self._is_first:  # The last control has handed them over, and may have had other settings.
            for backend in (replica.backend for replica in self._replicas):
                backend.set_fallbacks(stored_forms.still_offered(backend.fallbacks, offered))
            return
        self._on_disk = stored = await self._load()
        if stored.quarantine and settings.poison.enabled:
            longest = settings.poison.quarantine_for
            self._quarantine.replace_all(
                stored_forms.restore_entries(stored.quarantine, time.time(), longest)
            )
        for replica in self._replicas:
            fallbacks = stored_forms.restore_fallbacks(replica.entry, stored.backends, offered)
            replica.backend.set_fallbacks(fallbacks)
            for cause in fallbacks.in_force:
                replica.log.warning(f"the fallback for {cause} is still in force", cause=cause)
            if replica.supervisor and fallbacks.in_force != fallbacks.proven:
                replica.supervisor.carry_on_from(fallbacks)  # So that one that fails is withdrawn.

    def begin_saving(self) -> None:
        """Once Lifeline has started, so that a start with a mistyped command forgets nothing."""
        self._may_save = True
        self._save_soon()

    async def flush(self) -> None:
        """Returns once the file is up to date, or has failed to become so."""
        self._save_soon()
        await self._written.until(lambda: not (self._is_due or self._is_writing), DISK_TIMEOUT)

    @asynccontextmanager
    async def saved_at_end(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self.flush()

    async def _load(self) -> Stored:
        if self._file is None:
            return Stored()
        try:
            async with asyncio.timeout(DISK_TIMEOUT):
                return await in_thread(self._file.load)
        except (UnreadableError, OSError) as error:
            self._log.warning(
                "cannot read the stored quarantine and fallbacks; starting without them",
                file=str(self._file.path),
                reason=str(error) or "it was not read in time",
            )
            return Stored()

    def _describe(self) -> Stored:
        offered = self._live.settings.restart.fallbacks
        return Stored(
            quarantine=[stored_forms.store_entry(entry) for entry in self._quarantine.entries()],
            backends=[
                stored_forms.store_fallbacks(replica.entry, replica.backend.fallbacks, offered)
                for replica in self._replicas.listed()
                if replica.backend.fallbacks.in_force
            ],
        )

    def _save_soon(self) -> None:
        if self._may_save and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._save)

    def _save(self) -> None:
        """One write at a time, or an older one could land last."""
        if self._is_due and not self._is_writing:
            self._is_due, stored = False, self._describe()
            if self._file and stored != self._on_disk:
                self._is_writing = True
                in_thread(partial(self._file.save, stored)).add_done_callback(
                    partial(self._on_written, stored)
                )
        self._written.fire()

    def _on_written(self, stored: Stored, writing: "asyncio.Future[None]") -> None:
        """After a failure, the next change of any backend brings another try."""
        error, was_failing = writing.exception(), self._is_failing
        self._is_writing, self._is_failing, self._on_disk = False, bool(error), None if error else stored
        if error and not was_failing:
            self._log.warning(
                "cannot save the quarantine and fallbacks; they stay in memory. Check state_dir",
                file=self._file and str(self._file.path),
                reason=getattr(error, "strerror", None) or str(error),
            )
        self._save()


def review_quarantine(quarantine: Quarantine, fleet: Fleet, change: Change) -> None:
    """Not while an engine has yet to be launched: its command is unknown until then."""
    if change.new is State.READY and all(each.command for each in fleet.backends if each.supervised):
        quarantine.release_unless_killed({backend.command for backend in fleet.backends})


def _owner(root: Root, state_dir: Path) -> str:
    """Its machine and its address, which no other Lifeline has while it runs."""
    wanted = root.ports["wanted"]
    owner = f"{socket.gethostname()} {wanted['host']} {wanted['port']}"
    return owner if wanted["port"] else f"{owner} {_number_among(root, f'{state_dir.absolute()} {owner}')}"


def _number_among(root: Root, group: str) -> int:
    """Any number of Lifelines can ask for port 0. Each holds the lowest free number, as a socket's name."""
    if (held := root.take(_CLAIM)) is not None:
        with socket.socket(fileno=held) as claim:
            return int(claim.getsockname().rpartition(b"-")[2])
    with socket.socket(socket.AF_UNIX) as claim:
        for number in count():
            try:
                claim.bind(f"\0lifeline-decisions-{digest(group)[:24]}-{number}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                root.keep(_CLAIM, claim.fileno())
                break
    return number

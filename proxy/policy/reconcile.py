"""Matches the backends that the settings list with those that run, and names them. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from proxy.config import BackendSettings

# These change under a running engine. A change to any other key replaces the backend.
_ADJUSTABLE = {"api_key", "api_key_file", "weight", "max_concurrent", "models"}


@dataclass(frozen=True, slots=True)
class Entry:
    """One backend, as the settings describe it."""

    name: str
    engine: BackendSettings

    def is_like(self, other: "Entry") -> bool:
        """Whether one can become the other without a restart."""
        return self.name == other.name and is_same_engine(self.engine, other.engine)


def is_same_engine(old: BackendSettings, new: BackendSettings) -> bool:
    return old.model_dump(exclude=_ADJUSTABLE) == new.model_dump(exclude=_ADJUSTABLE)


def takes_place_of(old: BackendSettings, new: BackendSettings) -> bool:
    """To an operator, a backend is the same one while it keeps its address or the name that they gave it."""
    keeps_name = new.name is not None and new.name == old.name and not new.dns
    return keeps_name or (new.url is not None and new.url == old.url)


def list_entries(named: Mapping[str, BackendSettings], addresses: Mapping[str, list[str]]) -> list[Entry]:
    """One for each backend, and for each address of a DNS name that no other entry has."""
    entries: dict[str | None, Entry] = {}
    for name, engine in named.items():
        if engine.dns is None:
            entries[name if engine.command else engine.url] = Entry(name, engine)
            continue
        for url in addresses.get(engine.dns, ()):
            # Clients see names, and must not see addresses.
            own_name = f"{name}-{hashlib.sha256(url.encode()).hexdigest()[:6]}"
            entries.setdefault(url, Entry(own_name, engine.model_copy(update={"url": url})))
    return list(entries.values())


def match(wanted: Sequence[Entry], running: Sequence[Entry]) -> list[tuple[Entry, int | None]]:
    """Each wanted entry under its final name, with the index of the running one that it keeps or replaces."""
    pairs = _pair(wanted, running)
    names = {
        new: running[old].name
        for new, old in pairs.items()
        if is_same_engine(running[old].engine, wanted[new].engine)
    }
    for new, entry in enumerate(wanted):
        if new not in names:
            taken = {*names.values(), *(running[old].name for other, old in pairs.items() if other != new)}
            is_free = entry.engine.name is not None or entry.name not in taken
            # A child takes the lowest number. Another backend also avoids the names of the list's places.
            listed = (
                each for place, each in enumerate(wanted) if place not in names or not each.engine.command
            )
            names[new] = entry.name if is_free else _spare_name(entry, taken | {each.name for each in listed})
    return [(Entry(names[new], entry.engine), pairs.get(new)) for new, entry in enumerate(wanted)]


def _pair(wanted: Sequence[Entry], running: Sequence[Entry]) -> dict[int, int]:
    """An engine that others start is known by its address. Children pair off, the most alike first."""
    by_url = {each.engine.url: old for old, each in enumerate(running) if not each.engine.command}
    pairs = {
        new: by_url[each.engine.url]
        for new, each in enumerate(wanted)
        if not each.engine.command and each.engine.url in by_url
    }
    given_names = {each.engine.name for each in wanted}
    candidates = sorted(
        (_distance(child, entry, is_name_claimed=child.name in given_names), old, new)
        for old, child in enumerate(running)
        if child.engine.command
        for new, entry in enumerate(wanted)
        if entry.engine.command
    )
    for _, old, new in candidates:
        if new not in pairs and old not in pairs.values():
            pairs[new] = old
    return pairs


def _distance(child: Entry, entry: Entry, *, is_name_claimed: bool) -> list[bool]:
    """The port and the variables come before the command, since they say which GPUs an engine takes."""
    if is_name_claimed:  # An entry that is given this name decides, whatever else has changed.
        is_kept = entry.engine.name == child.name
    else:
        is_kept = is_same_engine(child.engine, entry.engine)
    differences = [
        getattr(child.engine, key) != getattr(entry.engine, key) for key in ("url", "env", "command", "cwd")
    ]
    return [not is_kept, child.name != entry.name, *differences]


def _spare_name(entry: Entry, taken: set[str]) -> str:
    prefix = "replica" if entry.engine.command else "backend"
    return next(name for index in count() if (name := f"{prefix}-{index}") not in taken)

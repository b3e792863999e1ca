"""The stored forms of the quarantine and of fallbacks, and what of them holds at a later start. No I/O."""

from collections.abc import Mapping
from itertools import takewhile

from proxy.config import BackendSettings, FallbackSettings
from proxy.diagnose.decision_file import StoredBackend, StoredEntry, StoredFallback, digest
from proxy.link.quarantine import MAX_ENTRIES, QuarantineEntry
from proxy.policy.reconcile import BackendEntry
from proxy.policy.restart import Fallbacks

Offered = Mapping[str, FallbackSettings]  # `restart.fallbacks`.


def store_entry(entry: QuarantineEntry) -> StoredEntry:
    named = entry.fingerprint, entry.route, entry.request_id, entry.cause, entry.incident
    return StoredEntry(*named, entry.since, entry.until, sorted(entry.commands), entry.refused)


def restore_entries(stored: list[StoredEntry], now: float, quarantine_for: float) -> list[QuarantineEntry]:
    """None lasts longer than a new one would, whatever has become of the setting or of the clock."""
    entries = []
    for each in stored[-MAX_ENTRIES:]:
        named = each.fingerprint, each.route, each.request_id, each.cause, each.incident
        since = min(each.since, now)
        if (until := min(each.until, since + quarantine_for)) > now:
            entries.append(QuarantineEntry(*named, since, until, frozenset(each.commands), each.refused))
    return sorted(entries, key=lambda entry: entry.until)


def store_fallbacks(backend: BackendEntry, fallbacks: Fallbacks, offered: Offered) -> StoredBackend:
    stored = [
        StoredFallback(cause, _effect(offered[cause]) if cause in fallbacks.proven else None)
        for cause in fallbacks.in_force
    ]
    return StoredBackend(backend.name, _command(backend.engine), stored)


def restore_fallbacks(backend: BackendEntry, stored: list[StoredBackend], offered: Offered) -> Fallbacks:
    """One whose flags or variables have changed is in force, and has yet to be proven."""
    own = (each for each in stored if (each.name, each.command) == (backend.name, _command(backend.engine)))
    served_with = {fallback.cause: fallback.served_with for each in own for fallback in each.fallbacks}
    in_force = tuple(cause for cause in served_with if cause in offered)
    proven = takewhile(lambda cause: served_with[cause] == _effect(offered[cause]), in_force)
    return still_offered(Fallbacks(in_force, tuple(proven)), offered)


def still_offered(fallbacks: Fallbacks, offered: Offered) -> Fallbacks:
    """Under other settings. One that is in force has all its deaths, so that no death brings it on again."""
    in_force = tuple(cause for cause in fallbacks.in_force if cause in offered)
    proven = tuple(cause for cause in fallbacks.proven if cause in offered)
    deaths = [cause for cause in fallbacks.deaths if cause in offered and cause not in in_force]
    deaths += [cause for cause in in_force for _ in range(offered[cause].after)]
    return Fallbacks(in_force, proven, tuple(deaths))


def _command(engine: BackendSettings) -> str:
    return digest((list(engine.command or ()), sorted(engine.env.items()), str(engine.cwd or "")))


def _effect(fallback: FallbackSettings) -> str:
    return digest((list(fallback.args), list(fallback.remove_args), sorted(fallback.env.items())))

"""Chooses among backends that are equally fit for a request."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from operator import attrgetter
from typing import Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary, ref

from proxy.apis.conversation import Conversation
from proxy.config.routing import RoutingSettings

COLDEST = 0.1  # The share of its weight that a returning engine begins with.
ALWAYS_ROOM_FOR = 4  # So few requests load no engine, however idle the others are.
MAX_REMEMBERED = 50_000
# A conversation that was displaced goes back to its own replica after this long, so that Lifelines agree.
LONGEST_DISPLACEMENT = 300.0
_BITS = 2**64 - 1
_SERVING_SINCE = attrgetter("serving_since")


class Candidate(Protocol):
    """What is asked of a backend."""

    @property
    def identity(self) -> str: ...
    @property
    def weight(self) -> float: ...
    @property
    def deaths(self) -> int: ...
    @property
    def serving_since(self) -> float: ...


B = TypeVar("B", bound=Candidate)


@dataclass(slots=True)
class Placement(Generic[B]):
    """Where a conversation's cache is."""

    backend: ref[B]
    deaths: int
    displaced_at: float | None  # Set if that is not where its hash points.


class Balancer(Generic[B]):
    def __init__(self) -> None:
        self._places: OrderedDict[int, Placement[B]] = OrderedDict()
        self._credit: WeakKeyDictionary[B, float] = WeakKeyDictionary()

    def recall(self, conversation: Conversation) -> Placement[B] | None:
        """A place is given out once, so that a flood of requests cannot all claim to be the next turn."""
        for mark in conversation.earlier:
            if place := self._places.pop(mark, None):
                return place
        return None

    def remember(self, mark: int, place: Placement[B]) -> None:
        self._places[mark] = place
        self._places.move_to_end(mark)
        if len(self._places) > MAX_REMEMBERED:
            self._places.popitem(last=False)

    def by_turns(self, loads: dict[B, int], settings: RoutingSettings, now: float, first: int = 0) -> B:
        """Of equals, the one at `first` is chosen, so that workers need not move in step."""
        weights = _weights(loads, settings.warm_up, now)
        if settings.policy != "round_robin":
            least = min(load / weights[backend] for backend, load in loads.items())
            weights = {each: weight for each, weight in weights.items() if loads[each] / weight == least}
        # Smooth weighted round robin: each earns its weight, and the richest pays for all.
        for backend, weight in weights.items():
            self._credit[backend] = self._credit.get(backend, 0.0) + weight
        order, first = list(weights), first % len(weights)
        chosen = max(order[first:] + order[:first], key=self._credit.__getitem__)
        self._credit[chosen] -= sum(weights.values())
        return chosen


def by_conversation(
    conversation: Conversation,
    place: Placement[B] | None,
    loads: dict[B, int],
    settings: RoutingSettings,
    now: float,
) -> tuple[B, Placement[B]]:
    """Rendezvous hashing with bounded loads."""
    weights = _weights(loads, settings.warm_up, now)
    per_weight = settings.load_factor * (sum(loads.values()) + 1) / sum(weights.values())
    if place is not None and (last := place.backend()) in loads and last.deaths == place.deaths:
        # Leaving costs a whole prefill, so a conversation sits out the swings that chance alone brings.
        bound = _bound(last, weights[last], per_weight)
        has_room = loads[last] < bound + 2 * math.sqrt(bound)
        if has_room and (place.displaced_at is None or now - place.displaced_at < LONGEST_DISPLACEMENT):
            return last, place
    key = _scramble(conversation.opening)  # The checksums of similar texts are not independent.
    distances = {each: _distance(key, each.identity) / weight for each, weight in weights.items()}
    ranked = sorted(distances, key=distances.__getitem__)
    for backend in ranked:
        if loads[backend] < _bound(backend, weights[backend], per_weight):
            return backend, Placement(ref(backend), backend.deaths, None if backend is ranked[0] else now)
    return ranked[0], Placement(ref(ranked[0]), ranked[0].deaths, None)


def _bound(backend: Candidate, weight: float, per_weight: float) -> float:
    return max(math.ceil(per_weight * weight), ALWAYS_ROOM_FOR * weight / backend.weight)


def _weights(loads: dict[B, int], warm_up: float, now: float) -> dict[B, float]:
    """Engines that began together have no one to lean on, and do not warm up."""
    weights, first = {}, None
    for backend in loads:
        weights[backend], age = backend.weight, now - backend.serving_since
        if age < warm_up:
            first = min(map(_SERVING_SINCE, loads)) if first is None else first
            if backend.deaths or backend.serving_since - first > warm_up:
                weights[backend] *= max(age / warm_up, COLDEST)
    return weights


def _distance(key: int, identity: str) -> float:
    """Exponentially distributed, so that dividing by a weight gives a share in proportion to it."""
    return -math.log(((_scramble(key ^ _seed(identity)) >> 12) + 0.5) / 2**52)


def _scramble(number: int) -> int:
    number = number * 0xBF58476D1CE4E5B9 & _BITS
    return (number ^ number >> 31) * 0x94D049BB133111EB & _BITS


@lru_cache(maxsize=4096)
def _seed(identity: str) -> int:
    return int.from_bytes(blake2b(identity.encode(), digest_size=8).digest())

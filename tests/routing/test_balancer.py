"""The shares that the policies give, over more conversations than sockets could carry in a test."""

import json
import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.apis import conversation
from proxy.apis.intent import read_intent
from proxy.apis.routes import RouteTable
from proxy.config.routing import RoutingSettings
from proxy.policy.routing import LONGEST_DISPLACEMENT, Balancer, by_conversation
from tests.harness.fleets import managed_fleet

SETTINGS = RoutingSettings()
CONVERSATIONS = [conversation.named(b"%d" % number) for number in range(4000)]


def idle(*weights):
    fleet = managed_fleet()
    for number, weight in enumerate(weights):
        fleet.add(f"gpu-{number}", f"http://gpu-{number}:8000", weight=weight, serving_since=0)
    return dict.fromkeys(fleet.backends, 0)


def bring_back(backend, now):
    backend._snapshot = replace(backend.snapshot, deaths=1, serving_since=now)


def homes(loads, now=1000):
    return [by_conversation(each, None, loads, SETTINGS, now)[0] for each in CONVERSATIONS]


def shares(loads, now=1000):
    counts = Counter(homes(loads, now))
    return [counts[backend] / len(CONVERSATIONS) for backend in loads]


def test_conversations_spread_by_weight():
    assert shares(idle(1, 1, 2, 4)) == pytest.approx([1 / 8, 1 / 8, 1 / 4, 1 / 2], abs=0.02)


def test_a_returning_engine_gains_its_share_slowly_and_only_its_own():
    loads = idle(1, 1)
    returning = next(iter(loads))
    before = homes(loads)
    bring_back(returning, 1000)
    assert [shares(loads, 1000 + age)[0] for age in (0, 15, 30)] == pytest.approx(
        [1 / 11, 1 / 3, 1 / 2], abs=0.02
    )
    assert all(
        old is returning for old, new in zip(before, homes(loads, 1015), strict=True) if new is returning
    )


@pytest.mark.parametrize("policy", ["least_loaded", "round_robin"])
def test_an_empty_returning_engine_is_not_flooded(policy):
    loads, balancer = dict.fromkeys(idle(1, 1), 50), Balancer()
    returning = next(iter(loads))
    loads[returning] = 0
    bring_back(returning, 1000)
    for _ in range(50):
        loads[balancer.by_turns(loads, RoutingSettings(policy=policy), 1000)] += 1
    assert 0 < loads[returning] <= 10


@given(st.integers(2, 9), st.lists(st.integers(0, 5), min_size=1, max_size=200))
def test_no_new_conversation_takes_a_replica_past_the_bound(replicas, arrivals):
    loads = idle(*[1] * replicas)
    for number in arrivals:
        loads[by_conversation(CONVERSATIONS[number], None, loads, SETTINGS, 1000)[0]] += 1
    assert max(loads.values()) <= max(4, math.ceil(1.25 * len(arrivals) / replicas))


def test_a_displaced_conversation_stays_with_its_cache_and_goes_home_in_the_end():
    loads, talk = idle(1, 1), CONVERSATIONS[0]
    home, _ = by_conversation(talk, None, loads, SETTINGS, 1000)
    exile, place = by_conversation(talk, None, loads | {home: 20}, SETTINGS, 1000)
    assert exile is not home
    assert by_conversation(talk, place, loads, SETTINGS, 1001)[0] is exile
    assert by_conversation(talk, place, loads, SETTINGS, 1001 + LONGEST_DISPLACEMENT)[0] is home


JSON = st.recursive(
    st.none() | st.integers() | st.text(st.characters(), max_size=5) | st.sampled_from(["user", "assistant"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "output"]), inner, max_size=3)
    ),
    max_leaves=8,
)
FIELDS = st.sampled_from(["messages", "system", "prompt", "input", "instructions", "prompt_cache_key"])


@given(st.sampled_from(["/v1/messages", "/v1/responses"]), st.dictionaries(FIELDS, JSON, max_size=3))
def test_a_conversation_of_any_shape_leaves_the_model_readable(path, fields):
    body = json.dumps({"model": "m", **fields}).encode()
    assert read_intent(RouteTable().match(path), "application/json", body).model == "m"

"""A backend's snapshot, who may write it, and what follows from it."""

from dataclasses import FrozenInstanceError

import pytest

from proxy.apis.failures import FailureKind
from proxy.apis.hop import Report
from proxy.policy.evidence import Health
from proxy.policy.monitor import next_probes, next_state, plan_requests
from proxy.policy.probes import Probe
from proxy.policy.snapshot import Drain, Snapshot, is_last_resort, is_recovering
from proxy.policy.state import State
from tests.fleet.world import SETTINGS, health, serving
from tests.harness.fleets import managed_fleet


def backend(state, **facts):
    return Snapshot("gpu", "http://gpu", "gpu", state=State(state), **facts)


def sidecar(state):
    return Report("instance", 0, state, restarting=state == "restarting", restarts=True, deaths=0)


async def test_a_snapshot_is_replaced_and_cannot_be_written():
    engine = managed_fleet().add("gpu", "http://gpu")
    before = engine.snapshot
    engine.change_state(State.READY, "it serves")
    engine.drain(Drain.OPERATOR, 0)
    assert (before.state, before.drains, engine.state) == (State.STARTING, {}, State.READY)
    with pytest.raises(FrozenInstanceError):
        engine.snapshot.deaths = 1
    for owner, name in (engine, "state"), (engine, "snapshot"), (engine.evidence, "progress_at"):
        with pytest.raises(AttributeError):
            setattr(owner, name, None)


@pytest.mark.parametrize(
    ("snapshot", "expected"),
    [
        (backend("dead"), False),
        (backend("dead", driven=True), True),
        (backend("dead", is_awaited=True), True),
        (backend("dead", driven=True, restarts_paused=True), False),
        (backend("starting", driven=True, restarts_paused=True), True),
        (backend("dead", driven=True, drains={Drain.OPERATOR: 0}), False),
        (backend("ready", drains={Drain.RESTART: 0}), True),
        (backend("failed", driven=True, drains={Drain.RESTART: 0}), False),
        (backend("dead", sidecar=sidecar("restarting")), True),
        (backend("dead", driven=True, sidecar=sidecar("failed")), False),
    ],
)
def test_requests_wait_only_for_a_backend_that_is_known_to_be_on_its_way(snapshot, expected):
    assert is_recovering(snapshot, serving()) is expected


def test_a_suspect_is_a_last_resort_until_it_is_likely_dead_and_is_then_waited_for():
    suspect, evidence = backend("suspect", driven=True), serving()
    assert (is_last_resort(suspect, evidence), is_recovering(suspect, evidence)) == (True, False)
    health(evidence, Health.FAILING, 1)
    assert (is_last_resort(suspect, evidence), is_recovering(suspect, evidence)) == (False, True)


def test_requests_are_asked_to_move_at_a_drains_deadline_or_a_stall_and_are_evicted_at_a_hang():
    drained, evidence = backend("ready", drains={Drain.OPERATOR: 5}), serving(work=1)
    plans = [plan_requests(drained, evidence, now, SETTINGS) for now in (4, 5, 10, 120)]
    both = [FailureKind.DRAINED, FailureKind.STALLED]
    assert [[move.kind for move in plan.moves] for plan in plans] == [[], both[:1], both, both]
    assert [plan.eviction is not None for plan in plans] == [False, False, False, True]


def test_behind_a_sidecar_no_silence_is_a_death_and_only_health_is_asked_while_it_rests():
    evidence = serving(work=1)
    evidence.record_canary_sent(7)
    assert next_state(backend("suspect"), evidence, 120, SETTINGS).state is State.DEAD
    assert next_state(backend("suspect", sidecar=sidecar("ready")), evidence, 120, SETTINGS) is None
    assert next_probes(backend("ready", sidecar=sidecar("draining")), evidence, 120, SETTINGS) == [
        Probe.HEALTH
    ]

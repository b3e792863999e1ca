"""A new engine meets a canary before it meets a client."""

import pytest

from proxy.policy.evidence import Canary, Health
from proxy.policy.state import State
from tests.fleet.world import Run, canary, due_at, health, state_at

STARTING, READY, DEAD = State.STARTING, State.READY, State.DEAD


def loaded(**facts):
    evidence = Run(**facts)
    health(evidence, Health.UNREACHABLE, 1)
    health(evidence, Health.OK, 2)
    return evidence


def test_an_engine_that_was_up_before_lifeline_needs_no_canary():
    evidence = Run()
    health(evidence, Health.OK, 0)
    assert state_at(0, evidence, STARTING) is READY


@pytest.mark.parametrize("state", [STARTING, DEAD])
def test_a_new_engine_waits_for_its_canary(state):
    evidence = loaded()
    assert state_at(2, evidence, state) is state
    assert "CANARY" in due_at(2, evidence, state)
    canary(evidence, Canary.UNANSWERED, 2)
    assert state_at(200, evidence, state) is state
    assert "CANARY" in due_at(200, evidence, state)
    canary(evidence, Canary.FINISHED, 200)
    assert state_at(200, evidence, state) is READY


@pytest.mark.parametrize("result", [Canary.INCONCLUSIVE, Canary.ERROR, Canary.ASLEEP])
@pytest.mark.parametrize(("then", "expected"), [(Health.OK, READY), (Health.FAILING, DEAD)])
def test_after_a_canary_that_proved_nothing_health_decides_once_it_has_caught_up(result, then, expected):
    evidence = loaded()
    canary(evidence, result, 2)
    health(evidence, Health.OK, 2.3)
    assert state_at(2.3, evidence, STARTING) is STARTING
    health(evidence, then, 3, 3.1, 3.2)
    assert state_at(3.2, evidence, STARTING) is expected


def test_a_canary_of_an_earlier_run_admits_nothing():
    evidence = loaded()
    canary(evidence, Canary.INCONCLUSIVE, 2)
    health(evidence, Health.FAILING, 3)
    health(evidence, Health.OK, 60)
    assert state_at(60, evidence, DEAD) is DEAD
    assert "CANARY" in due_at(60, evidence, DEAD)


@pytest.mark.parametrize(("lingers_until", "states"), [(None, [DEAD, DEAD]), (100, [STARTING, DEAD])])
def test_lost_canaries_end_a_start_unless_they_may_be_the_old_engines(lingers_until, states):
    evidence = loaded(lingers_until=lingers_until)
    canary(evidence, Canary.LOST, 2, 3, 4)
    assert [state_at(now, evidence, STARTING) for now in (4, 101)] == states

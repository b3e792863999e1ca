"""When strikes are enough to blame a request."""

import pytest

from proxy.diagnose.diagnosis import Diagnosis, Scope
from proxy.policy.poison import HEAD_START, Death, Manner, Strike, Suspect, is_enough
from tests.fleet.world import Run


def death(cause=None, scope=Scope.REPLICA, **known):
    return Death(None, "", 1, cause and Diagnosis(cause, "", scope, "", ""), **known)


def strike(age=0.1, of=None, arrived_at=0, **more):
    return Strike(of or death(), arrived_at, arrived_at + age, age, **more)


def suspect(*strikes):
    found = Suspect("fingerprint", "chat", "id", strikes=list(strikes))
    for each in strikes:
        each.death.suspects.append(found)
    return found


def killed(age):
    return strike(age, seen_as=Manner.KILLED)


def late(events):
    return strike(5, events=events, is_early=False)


@pytest.mark.parametrize(
    ("strikes", "other_deaths", "expected"),
    [
        ([strike(0.1), strike(1)], 0, True),
        ([strike(), strike()], 1, True),
        ([strike(), strike()], 2, False),
        ([strike(), strike(), strike()], 2, True),
        ([strike(), strike(), strike()], 7, False),
        ([strike(0.1), strike(1), strike(0.1)], 2, False),
        ([strike(0.1), strike(1), strike(0.1), strike(1)], 2, True),
        ([killed(0.1), killed(0.1)], 0, True),
        ([killed(2), killed(2)], 0, False),
        ([killed(2), killed(2), killed(2)], 0, True),
        ([late(8), late(8)], 0, False),
        ([late(8), late(8), late(8)], 0, True),
    ],
)
def test_the_more_else_could_explain_the_deaths_the_more_it_takes(strikes, other_deaths, expected):
    recent = [*(each.death for each in strikes), *(death() for _ in range(other_deaths))]
    assert is_enough(strikes, recent, is_alone=True) is expected


@pytest.mark.parametrize(
    "first",
    [
        strike(of=death(on_purpose=True)),
        strike(of=death(has_culprit=True)),
        strike(of=death("gpu_hardware_fault")),
        strike(of=death("shm_exhausted", Scope.CONFIG)),
        strike(of=death("host_oom_kill")),
        strike(seen_as=Manner.HUNG),
        strike(evidence=Run(progress_at=5)),
    ],
    ids=["sigterm", "poison", "hardware", "config", "sigkill", "hang", "lived-on"],
)
def test_a_death_of_another_kind_does_not_add_to_a_crash(first):
    last = strike(of=death("device_side_assert", Scope.REQUEST))
    assert suspect(first, last).counted == [last]


@pytest.mark.parametrize(("lasted", "is_accused"), [(1, True), (1 + HEAD_START, False)])
def test_in_a_group_only_the_last_to_arrive_is_accused_and_only_if_the_timing_fits(lasted, is_accused):
    first, second = death(), death()
    leader = suspect(strike(1, first, 0.01), strike(lasted, second, 10))
    follower = suspect(strike(1.01, first, 0), strike(lasted - HEAD_START, second, 10 + HEAD_START))
    newcomer = suspect(strike(0.1, second, 11))

    second.accuse([first, second])

    assert follower.rivals is newcomer.rivals is None
    assert set(leader.rivals or ()) == ({follower, newcomer} if is_accused else set())

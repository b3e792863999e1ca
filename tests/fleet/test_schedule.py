"""Which probes are due, at the default settings."""

from proxy.engine.metrics import EngineStats
from proxy.policy.evidence import Canary, Health
from proxy.policy.state import State
from tests.fleet.world import Run, canary, due_at, health, serving


def test_a_starting_engine_gets_only_health_checks_and_a_ready_one_a_first_canary():
    evidence = Run()
    assert due_at(100, evidence, State.STARTING) == {"HEALTH"}
    health(evidence, Health.OK, 100)
    assert due_at(100, evidence) == {"CANARY"}


def test_an_idle_engine_gets_health_checks_and_a_rare_canary():
    assert [due_at(now, serving()) for now in (0.9, 1, 29, 30)] == [
        set(),
        {"HEALTH"},
        {"HEALTH"},
        {"HEALTH", "CANARY"},
    ]


def test_an_engine_whose_tokens_flow_gets_nothing_else():
    evidence = serving(work=5)
    evidence.token(999)
    assert due_at(1000, evidence) == {"HEALTH"}


def test_silence_brings_the_counters_first_and_a_canary_before_the_stall():
    evidence = serving(work=1)
    assert [due_at(now, evidence) - {"HEALTH"} for now in (2, 3, 7.1)] == [
        set(),
        {"STATS"},
        {"STATS", "CANARY"},
    ]


def test_clients_that_give_up_early_do_not_hide_a_hang():
    evidence = serving()
    evidence.set_work(29.5, 1)
    assert "CANARY" in due_at(30, evidence)


def test_a_failed_request_brings_probes_at_once_and_often():
    evidence = serving()
    evidence.record_suspicion(0.01)
    evidence.want_probes(0.01, canary=True)
    assert due_at(0.01, evidence, State.SUSPECT) == {"HEALTH", "CANARY"}
    health(evidence, Health.FAILING, 0.01)
    assert [due_at(now, evidence, State.SUSPECT) for now in (0.05, 0.12)] == [set(), {"HEALTH"}]


def test_a_canary_that_proves_nothing_is_not_hurried():
    evidence = serving(work=1)
    canary(evidence, Canary.INCONCLUSIVE, 7)
    assert ["CANARY" in due_at(now, evidence) for now in (9, 17)] == [False, True]


def test_a_sleeping_engine_gets_no_canary():
    evidence = serving()
    evidence.record_stats(EngineStats(asleep=True), 1)
    assert due_at(100, evidence, State.SLEEPING) == {"HEALTH", "STATS"}


def test_trouble_behind_a_waiting_canary_asks_once_whether_the_engine_sleeps():
    evidence = serving()
    evidence.record_canary_sent(0.1)
    evidence.record_suspicion(0.2)
    assert "STATS" in due_at(0.2, evidence, State.SUSPECT)
    evidence.record_stats(EngineStats(), 0.3)
    assert "STATS" not in due_at(0.4, evidence, State.SUSPECT)

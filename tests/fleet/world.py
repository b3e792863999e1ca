"""An engine's evidence on a clock that the test owns."""

from proxy.config import HealthSettings
from proxy.policy.evidence import Canary, EngineStats, Evidence, Health
from proxy.policy.health import judge
from proxy.policy.probes import due_probes
from proxy.policy.state import State

SETTINGS = HealthSettings()
METRICS = EngineStats((1.0,), has_generated=True)


def serving(*, metrics=True, work=0, answering=False):
    """An engine that was last seen well at time 0, and took its work then."""
    evidence = Evidence(born_at=-100, has_served=True)
    evidence.record_health(Health.OK, "", 0)
    canary(evidence, Canary.FINISHED, 0)
    evidence.record_stats(METRICS if metrics else EngineStats(), 0)
    for _ in range(work):
        evidence.add_work(1, answering, 0)
    return evidence


def canary(evidence, result, *times):
    for time in times:
        evidence.record_canary_sent(time)
        evidence.record_canary(result, time, time)


def health(evidence, result, *times):
    for time in times:
        evidence.record_health(result, result.name, time)


def state_at(now, evidence, state=State.READY):
    verdict = judge(state, evidence, now, SETTINGS)
    return verdict.state if verdict else state


def due_at(now, evidence, state=State.READY):
    return {probe.name for probe in due_probes(state, evidence, now, SETTINGS)}

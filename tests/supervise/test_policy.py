"""When the next start comes."""

from hypothesis import given
from hypothesis import strategies as st

from proxy.config import RestartSettings
from proxy.policy.restart import STABLE_AFTER, History, plan_restart

DEFAULTS = RestartSettings()
CHANCES = st.floats(0, 1, exclude_max=True)


def after(*lives):
    """Each life is the seconds that it served, or None for a start that never did."""
    history = History()
    for life in lives:
        history = history.after_failed_start() if life is None else history.after_serving(life)
    return history


def span(history):
    return tuple(plan_restart(history, DEFAULTS, chance).delay for chance in (0, 1))


def test_a_first_death_restarts_almost_at_once_and_later_ones_back_off_with_jitter():
    spans = [span(after(*[1] * deaths)) for deaths in (1, 2, 3, 4, 8, 5000)]
    assert spans == [(0, 0.25), (0.5, 1), (1, 2), (2, 4), (30, 60), (30, 60)]


def test_a_stable_run_clears_the_record():
    assert span(after(1, 1, 1, None, STABLE_AFTER)) == span(after(1))


def test_starts_that_never_serve_end_in_failed_and_a_long_wait():
    assert [plan_restart(after(*[None] * n), DEFAULTS, 0).failed for n in (1, 2, 3)] == [False, False, True]
    assert [span(after(*[None] * n)) for n in (1, 2, 3)] == [(0.5, 1), (1, 2), (300, 600)]


@given(st.lists(st.none() | st.floats(0, 1000)), st.floats(0, 1000), CHANCES)
def test_the_death_of_a_serving_engine_is_never_failed(earlier, life, chance):
    assert not plan_restart(after(*earlier, life), RestartSettings(max_failed_starts=1), chance).failed


@given(st.lists(st.none() | st.floats(0, 1000)), CHANCES, st.booleans())
def test_an_engine_that_did_serve_starts_again_within_a_minute(later, chance, hopeless):
    assert plan_restart(after(1, *later), RestartSettings(backoff=600), chance, hopeless=hopeless).delay <= 60

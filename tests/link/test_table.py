"""The shared table, and the traffic that several workers count in it."""

from itertools import count
from types import SimpleNamespace

import pytest

from proxy.apis.routes import Task
from proxy.control.fleet.columns import Columns
from proxy.link.cells import IN_FLIGHT
from proxy.link.lease import Lease
from proxy.link.table import COLUMN, FIRST_COLUMN, MAX_COLUMNS
from proxy.link.traffic import Traffic
from proxy.policy.evidence import NEVER
from tests.harness.fleets import private_tables

RUN, NEXT_RUN = 2**52 - 1, 2**52 - 2  # The largest, which a cell must still tell apart.


class Worker:
    """As much of a backend's copy as a lease uses."""

    drains, traffic = (), None

    def __init__(self, table):
        self.table = table
        self.begin_run(RUN)

    def begin_run(self, run):
        earlier, self.traffic = self.traffic, Traffic(self.table, FIRST_COLUMN, run, self.traffic)
        self.traffic.begin_counting(is_new_backend=earlier is None)

    def lease(self, task=Task.GENERATE):
        return Lease(self, None, task)


@pytest.fixture
def scene(monkeypatch):
    """Leases read the times 1, 2, 3 and so on. `seen` is control's view."""
    monkeypatch.setattr("proxy.link.lease.monotonic", count(1).__next__)
    table, first, second = private_tables(3)
    seen = Traffic(table, FIRST_COLUMN, RUN)
    return SimpleNamespace(table=table, seen=seen, first=Worker(first), second=Worker(second))


def counts(traffic):
    return traffic.in_flight, traffic.work, traffic.answering


def test_a_cell_adds_up_over_the_rows_in_use_until_its_row_is_cleared():
    tables = first, *_ = private_tables(3)
    for table, value in zip(tables, (1, 20, 300), strict=True):
        table.own[IN_FLIGHT], table.own_column(MAX_COLUMNS - 1)[COLUMN - 1] = value, -value
    assert (list(first.each(IN_FLIGHT)), first.total(COLUMN - 1, MAX_COLUMNS - 1)) == ([1, 20, 300], -321)
    first.clear(2)
    assert (list(first.each(IN_FLIGHT)), first.total(COLUMN - 1, MAX_COLUMNS - 1)) == ([1, 0, 300], -301)
    first.use_rows_up_to(2)
    assert first.total(IN_FLIGHT) == 1


def test_every_process_sees_the_requests_of_all(scene):
    leases = [scene.first.lease(), scene.second.lease(), scene.second.lease(), scene.second.lease(None)]
    leases[0].record_progress()
    leases[1].set_waiting(False)
    assert counts(scene.seen) == counts(scene.first.traffic) == (4, 2, 1)
    assert counts(Traffic(scene.table, FIRST_COLUMN + 1, RUN)) == (0, 0, 0)
    for lease in leases * 2:
        lease.release()
    assert counts(scene.seen) == (0, 0, 0)


def test_work_dates_from_the_worker_that_has_been_busy_longest_and_idleness_from_the_last(scene):
    assert scene.seen.work_changed_at == NEVER
    older, newer = scene.first.lease(), scene.second.lease()
    assert older.began_at < scene.seen.work_changed_at < newer.began_at
    older.release()
    busy_since = scene.seen.work_changed_at
    assert busy_since == newer.began_at + 1
    newer.release()
    assert scene.seen.work_changed_at == busy_since + 2


def test_a_worker_that_ends_frees_its_share_and_what_it_showed_is_remembered(scene):
    scene.first.lease()
    lease = scene.second.lease(Task.EMBED)
    lease.record_progress()
    lease.note_output_at(50)
    assert (scene.seen.output_at, scene.seen.backlog_at, scene.seen.task) == (50, NEVER, Task.EMBED)
    scene.table.clear(3)
    assert (counts(scene.seen), scene.seen.output_at, scene.seen.task) == ((1, 1, 0), 50, Task.EMBED)


def test_a_new_run_inherits_the_leases_and_none_of_their_evidence(scene):
    old, late = scene.first.lease(), scene.second.lease()
    old.record_progress()
    seen = Traffic(scene.table, FIRST_COLUMN, NEXT_RUN, scene.seen)
    scene.first.begin_run(NEXT_RUN)
    for lease in old, late:  # The second worker has yet to hear of the new run.
        lease.record_progress()
    assert (counts(seen), seen.output_at, seen.task) == ((2, 0, 0), NEVER, Task.GENERATE)
    scene.second.begin_run(NEXT_RUN)
    assert scene.seen.output_at > NEVER
    scene.first.lease()
    old.release()
    late.release()
    assert counts(seen) == (1, 1, 0)


def test_a_column_that_is_used_again_begins_empty(scene):
    scene.first.lease().record_progress()
    fresh = Worker(scene.first.table).traffic
    assert (counts(fresh), fresh.output_at, fresh.task) == ((0, 0, 0), NEVER, None)


def test_a_freed_column_is_the_last_to_be_given_again():
    columns = Columns()
    first, second = columns.take(), columns.take()
    columns.free(first)
    rest = [columns.take() for _ in range(MAX_COLUMNS - FIRST_COLUMN - 1)]
    assert (first, rest) == (FIRST_COLUMN, [*range(second + 1, MAX_COLUMNS), first])
    with pytest.raises(OverflowError):
        columns.take()


def test_a_key_keeps_its_column_for_as_long_as_it_is_listed():
    columns = Columns()
    backend, before = columns.take(), dict(columns.for_keys({"stays", "goes"}))
    after = columns.for_keys({"stays", "comes"})
    assert (after.keys(), after["stays"]) == ({"stays", "comes"}, before["stays"])
    assert after["comes"] not in (backend, *before.values())
    assert columns.taken == {backend, *after.values()}

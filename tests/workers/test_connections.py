"""Clients' connections with several workers: who accepts them, and how they fare when a worker goes."""

import asyncio
import os
import signal
import socket
from contextlib import AsyncExitStack, ExitStack

import pytest

from proxy.link.table import Table
from proxy.runtime.acceptor import Acceptor
from proxy.runtime.descriptors import Descriptors
from proxy.worker.shared import accepting
from proxy.worker.shared.accepting import FEW, PASS_OVER_FOR, PATIENCE, AcceptTurns
from tests.forwarding.raw_http import ask, chunk, connect, request
from tests.forwarding.scripted import DONE, STREAM_HEAD, STREAMED, answer, event
from tests.forwarding.test_tls_backlog import narrow_tls, serve_tls
from tests.harness.waiting import DEADLINE, eventually

NOW = 1000.0


class Row:
    """As much of a worker as decides who accepts."""

    def __init__(self, table):
        self.descriptors = Descriptors(lambda: 0, pytest.fail)
        self.connections = self.descriptors.connections
        self.turns = AcceptTurns(table, self.descriptors)
        self.connections.watch(self.turns.publish)

    def pretend(self, count):
        self.connections.open = dict.fromkeys(range(-count, 0))
        self.turns.publish()


@pytest.fixture
def rows():
    descriptor = Table.create()
    Table(descriptor, 0).use_rows_up_to(4)
    yield [Row(Table(descriptor, row)) for row in range(1, 5)]
    os.close(descriptor)


def give(rows, *counts):
    for row, count in zip(rows, counts, strict=True):
        row.pretend(count)


def stepping_aside(rows):
    return [row.turns.is_for_another(0, NOW) for row in rows]


def test_only_a_worker_with_clearly_more_steps_aside(rows):
    give(rows, 0, 2, 3, 100)
    assert stepping_aside(rows) == [False, False, True, True]
    give(rows, 250, 255, 265, 250)
    assert stepping_aside(rows) == [False, False, True, False]


def test_nobody_waits_for_a_worker_that_is_full_or_leaving(rows):
    full, leaving = rows[:2]
    full.descriptors.max_clients = 5
    give(rows, 5, 0, 100, 100)
    leaving.connections.end_reuse()
    assert stepping_aside(rows) == [True, True, False, False]


def test_a_frozen_worker_is_passed_over_and_the_others_stay_even(rows):
    frozen, least, more, _ = rows
    give(rows, 0, 50, 100, 100)
    assert least.turns.is_for_another(PATIENCE / 2, NOW)
    assert not least.turns.is_for_another(PATIENCE, NOW)
    assert [least.turns.has_had_its_turn(taken, NOW) for taken in (1, FEW)] == [False, True]
    least.turns.note_look(NOW)
    assert more.turns.is_for_another(PATIENCE, NOW)
    assert not least.turns.is_for_another(0, NOW + PASS_OVER_FOR / 2)
    assert least.turns.is_for_another(0, NOW + PASS_OVER_FOR)
    frozen.turns.note_look(NOW + PATIENCE)
    assert least.turns.is_for_another(0, NOW + PASS_OVER_FOR / 2)


@pytest.mark.parametrize("at_once", [1, 200])
async def test_four_share_connections_evenly(rows, at_once, monkeypatch):
    monkeypatch.setattr(accepting, "PATIENCE", DEADLINE)  # On a busy machine all four would seem frozen.
    with ExitStack() as cleanup:
        listening = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=200))
        accepted = asyncio.Queue()
        for row in rows:
            cleanup.callback(Acceptor(listening.dup(), row.descriptors, accepted.put, row.turns).close)
        async with asyncio.timeout(DEADLINE):
            for _ in range(200 // at_once):
                for _ in range(at_once):
                    cleanup.enter_context(socket.create_connection(listening.getsockname()))
                for _ in range(at_once):
                    cleanup.enter_context(await accepted.get())
        counts = [len(row.connections.open) for row in rows]
    assert max(counts) - min(counts) <= 4


def clients_of(proxy, worker):
    """Their ports."""
    port = int(proxy.url.rpartition(":")[2])
    return {each.raddr.port for each in worker.net_connections() if each.raddr and each.laddr.port == port}


def port_of(client):
    return client.writer.get_extra_info("sockname")[1]


async def test_a_frozen_worker_holds_nobody_up_and_catches_up_afterwards(stage, engine):
    proxy = await stage.serve(engine, workers=2)
    await eventually(lambda: len(proxy.processes("worker")) == 2)
    frozen, other = proxy.processes("worker")
    async with AsyncExitStack() as kept:

        async def add_clients(count):
            for _ in range(count):
                client = await kept.enter_async_context(connect(proxy))
                assert (await client.ask(request())).status == 200

        async def has_caught_up():
            await add_clients(10)
            return len(clients_of(proxy, frozen)) >= len(clients_of(proxy, other)) - 5

        async def both_accept():
            await add_clients(1)
            return clients_of(proxy, frozen) and clients_of(proxy, other)

        await eventually(both_accept)
        frozen.suspend()
        await add_clients(30)
        frozen.resume()
        await eventually(has_caught_up)
    assert not await proxy.logs("process failed")


async def upgrade(proxy):
    """Returns the workers that leave."""
    old, count = proxy.processes("worker"), len(proxy.written("upgraded"))
    proxy.process.send_signal(signal.SIGUSR2)
    await proxy.logged("upgraded", count + 1)
    return old


async def await_end(workers):
    await eventually(lambda: not any(worker.is_running() for worker in workers))


def streams_until(go_on):
    async def script(peer, asked):
        if b"stream" not in asked.body:
            await peer.send(answer())
            return
        await peer.send(STREAM_HEAD + chunk(event("a")))
        await go_on.wait()
        await peer.send(chunk(DONE) + chunk(b""))

    return script


async def test_no_request_fails_on_kept_connections_across_upgrades(stage, engine):
    proxy, is_over = await stage.serve(engine, workers=2), asyncio.Event()

    async def script(peer, _request):
        await peer.send(STREAM_HEAD + chunk(event("a")))
        await asyncio.sleep(0.02)  # So that upgrades fall inside answers too.
        await peer.send(chunk(DONE) + chunk(b""))

    engine.script = script

    async def keep_asking(pause):
        """It never tries again, and connects again only when it is told to."""
        while not is_over.is_set():
            async with connect(proxy) as client:
                while not is_over.is_set():
                    got = await client.ask(request(body=STREAMED))
                    assert got.body == event("a") + DONE
                    if got.header("connection") == "close":
                        break
                    await asyncio.sleep(pause)

    async with AsyncExitStack() as kept, asyncio.TaskGroup() as group:
        # More than the channel between the workers takes at once.
        idle = [await kept.enter_async_context(connect(proxy)) for _ in range(350)]
        for pause in (0, 0.003, 0.02, 0.1):
            group.create_task(keep_asking(pause))
        for _ in range(2):
            await await_end(await upgrade(proxy))
            for client in idle[::50]:
                assert (await client.ask(request(body=STREAMED))).header("connection") is None
        is_over.set()
        held = set().union(*(clients_of(proxy, worker) for worker in proxy.processes("worker")))
        assert held >= set(map(port_of, idle))


async def test_a_connection_moves_only_between_requests(stage, engine):
    proxy, go_on = await stage.serve(engine, workers=1), asyncio.Event()
    engine.script = streams_until(go_on)
    in_chunks = request(body=b"", headers=[("Transfer-Encoding", "chunked")]) + chunk(b"{}") + chunk(b"")
    async with AsyncExitStack() as kept:
        clients = [await kept.enter_async_context(connect(proxy)) for _ in range(5)]
        busy, begun, pipelining, chunked, idle = clients
        await busy.send(request(body=STREAMED))
        head = await busy.read_head()
        await begun.send(request()[:9])
        await pipelining.ask(request() + request()[:9])
        await chunked.ask(in_chunks)
        await idle.ask(request())

        [old] = await upgrade(proxy)
        # The old worker answers these, and says that it is the last time.
        rests = (begun.ask(request()[9:]), pipelining.ask(request()[9:]), chunked.ask(request()))
        assert {(got.status, got.header("connection")) for got in await asyncio.gather(*rests)} == {
            (200, "close")
        }
        assert (await idle.ask(request())).header("connection") is None
        assert port_of(busy) in clients_of(proxy, old)

        go_on.set()
        assert await busy.read_body(head) == event("a") + DONE
        assert (await busy.ask(request())).header("connection") is None
        await await_end([old])
        assert clients_of(proxy, proxy.worker) >= {port_of(busy), port_of(idle)}


async def test_a_tls_connection_stays_for_a_last_answer(stage, engine, tmp_path):
    proxy, authority = await serve_tls(stage, engine, tmp_path, workers=1)
    engine.script = streams_until(go_on := asyncio.Event())
    async with narrow_tls(proxy, authority) as client:
        await client.send(request(body=STREAMED))
        head = await client.read_head()
        old = await upgrade(proxy)
        go_on.set()
        await client.read_body(head)
        got = await client.ask(request())
        assert (got.status, got.header("connection")) == (200, "close")
    await await_end(old)


async def test_an_answer_that_ends_by_close_is_reset_if_its_worker_is_killed(stage, engine):
    proxy, go_on = await stage.serve(engine, workers=1), asyncio.Event()
    engine.script = streams_until(go_on)
    async with connect(proxy) as client:
        await client.send(request(body=STREAMED, version="1.0"))
        await client.reader.readuntil(event("a"))
        proxy.worker.kill()
        with pytest.raises(ConnectionResetError):
            await client.reader.read()
    go_on.set()
    assert (await ask(proxy, request(body=STREAMED, version="1.0"))).body == event("a") + DONE

"""An engine's port stays free while the engine loads."""

import socket

import pytest

from proxy.config.values import LOOPBACK
from proxy.control.supervise import ports
from proxy.control.supervise.ports import is_taken, reserve_port
from tests.harness.processes import unused_port


@pytest.fixture
def kernel_range(tmp_path, monkeypatch):
    path = tmp_path / "ip_local_port_range"
    monkeypatch.setattr(ports, "_KERNEL_RANGE", path)
    return path


def test_ports_lie_above_those_that_the_kernel_hands_out(kernel_range):
    kernel_range.write_text("32768\t60999\n")
    assert min(unused_port() for _ in range(20)) > 60999
    port, claim = reserve_port(())
    with claim:
        assert port > 60999
        assert not is_taken(LOOPBACK, port)


@pytest.mark.parametrize("text", ["1024\t65535\n", "", None])
def test_with_no_room_above_them_the_kernel_chooses(kernel_range, text):
    if text is not None:
        kernel_range.write_text(text)
    port, claim = reserve_port(())
    with claim:
        assert port > 0


def test_a_port_that_is_named_or_claimed_or_bound_is_passed_over(monkeypatch):
    claimed = unused_port()
    reserved = [reserve_port(()) for _ in range(3)]
    named, bound, free = (port for port, _ in reserved)
    for _, claim in reserved:
        claim.close()
    monkeypatch.setattr(ports, "_quiet_ports", lambda: [named, claimed, bound, free])
    with socket.create_server((LOOPBACK, bound)):
        port, claim = reserve_port(besides={named})
    with claim:
        assert port == free

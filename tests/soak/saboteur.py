"""`lifeline serve -c FILE`, with bugs that signals set off."""

import asyncio
import math
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import psutil
from proxy.root.runner import serve

from proxy.config import load_settings
from proxy.link.lease import Lease
from proxy.link.quarantine import Entry
from tests.soak.footprint import MIB

LEAK, MISBEHAVE = signal.SIGUSR1, signal.SIGUSR2


def leak(lifeline, kept):
    """One of each."""
    kept += [
        asyncio.create_task(asyncio.Event().wait()),
        os.open(os.devnull, os.O_RDONLY),
        subprocess.Popen(["true"]),  # Never waited for.
        b"x" * 16 * MIB,
        Lease(lifeline.link.fleet.backends[0], Mock(), None),
    ]


def misbehave(lifeline):
    fleet = lifeline.link.fleet
    for connection in psutil.Process().net_connections():
        if connection.raddr and connection.laddr.port == lifeline.main.port:
            with socket.fromfd(connection.fd, connection.family, connection.type) as client:
                client.shutdown(socket.SHUT_WR)
    fleet.backends[1].condemn("on a whim")
    lifeline.link.quarantine.add(Entry("whim", "chat", "whim", "unknown", None, 0, math.inf))
    type(fleet.backends[0]).drain = Mock(side_effect=RuntimeError)
    raise RuntimeError


def install(lifeline):
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(LEAK, leak, lifeline, [])
    loop.add_signal_handler(MISBEHAVE, misbehave, lifeline)


if __name__ == "__main__":
    path = Path(sys.argv[-1])
    serve(partial(load_settings, path), path, install)

"""`lifeline serve -c FILE`, with bugs that signals to control or to a worker set off."""

import asyncio
import math
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

from proxy.config import load_settings
from proxy.link.lease import Lease
from proxy.link.quarantine import QuarantineEntry
from proxy.root import launcher
from proxy.root.start import become_launcher
from proxy.worker.worker import Worker
from tests.soak.footprint import MIB

LEAK, MISBEHAVE, FORGET = signal.SIGUSR1, signal.SIGVTALRM, signal.SIGPROF


def leak(worker, kept):
    """One of each."""
    kept += [
        asyncio.create_task(asyncio.Event().wait()),
        os.open(os.devnull, os.O_RDONLY),
        subprocess.Popen(["true"]),  # Never waited for.
        b"x" * 16 * MIB,
        Lease(worker.fleet.backends[0], Mock(), None),
    ]


def misbehave(control):
    control.fleet.backends[1].condemn("on a whim")
    control.published.quarantine.add(QuarantineEntry("whim", "chat", "whim", "unknown", None, 0, math.inf))
    type(control.fleet.backends[0]).drain = Mock(side_effect=RuntimeError)
    raise RuntimeError


def forget(control):
    control.handover.save = lambda: None


def install_in_control(process):
    for number, bug in (MISBEHAVE, misbehave), (FORGET, forget):
        asyncio.get_running_loop().add_signal_handler(number, bug, process.control)


def install_in_workers():
    build = Worker.__init__

    def build_with_bug(worker, *parts):
        build(worker, *parts)
        asyncio.get_running_loop().add_signal_handler(LEAK, leak, worker, [])

    Worker.__init__ = build_with_bug


if __name__ == "__main__":
    root, path = become_launcher(), Path(sys.argv[-1])
    install_in_workers()
    launcher.serve(root, partial(load_settings, path), path, install_in_control)

"""Splits the command into the top process and its first launcher, before much has been imported."""

import os
import signal
import socket
import sys
from pathlib import Path

from proxy.link import packets
from proxy.link.root import Root
from proxy.root import linux
from proxy.root.children import CHANNEL_VARIABLE
from proxy.root.top import SIGNALS, Top


def become_launcher() -> Root:
    """Returns in a launcher. The top process stays here, and exits when Lifeline has ended."""
    if inherited := os.environ.pop(CHANNEL_VARIABLE, None):
        channel = socket.socket(fileno=int(inherited))
        channel.set_inheritable(False)
    else:
        channel = _fork_from_top()
    # The top process alone acts on these. Handlers, since an engine would inherit an ignored signal.
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    linux.die_with_parent()
    linux.set_name("lifeline-launch")
    return Root(channel)


def _fork_from_top() -> socket.socket:
    linux.fill_closed_streams()
    linux.raise_open_file_limit()
    linux.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    ours, theirs = packets.pair()
    if pid := os.fork():
        theirs.close()
        sys.exit(Top(_own_command()).run(ours, pid))
    ours.close()
    return theirs


def _own_command() -> list[str]:
    """Links are not followed, so that one which now points to another environment starts that one's."""
    program, *arguments = sys.argv
    is_script = Path(program).name == "lifeline"
    return [*([str(Path(program).absolute())] if is_script else [sys.executable, "-m", "proxy"]), *arguments]

"""Lifeline with bugs put in from outside: `python -m tests.forwarding.with_bugs FILE ARGUMENTS`.

While FILE holds the name of one of `PLACES`, the next call there raises.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

from tests.harness.bugs import plant

PLACES = {
    "head": "proxy.gateway.relay:Relay.__init__",
    "parser": "proxy.wire.http:ResponseParser.on_header",
    "event": "proxy.wire.sse:EventFramer.feed",
    "lane": "proxy.gateway.lane:Lane.carry",
    "answer": "proxy.wire.dialects:Dialect.read_body",
    "end": "proxy.gateway.relay:Relay.end",
    "record": "proxy.gateway.resume.token_run:TokenRun.read",
    "unread": "proxy.fleet.lease:Lease.record_progress",
    "keep-alive": "proxy.gateway.downstream:Downstream._keep_alive",
    "realtime": "proxy.gateway.realtime:_Bridge._carry_down",
}


def take_switch(switch, name):
    if is_due := switch.read_text() == name:
        switch.write_text("")
    return is_due


if __name__ == "__main__":
    path = Path(sys.argv.pop(1))
    for name, place in PLACES.items():
        plant(place, partial(take_switch, path, name))
    runpy.run_module("proxy", run_name="__main__")

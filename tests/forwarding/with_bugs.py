"""Lifeline with bugs put in from outside: `python -m tests.forwarding.with_bugs FILE ARGUMENTS`.

While FILE holds the name of one of `PLACES`, the next call there raises.
"""

import pkgutil
import runpy
import sys
from pathlib import Path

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


def plant(name, switch):
    owner, _, method = PLACES[name].rpartition(".")
    holder = pkgutil.resolve_name(owner)
    original = getattr(holder, method)

    def with_bug(*args, **kwargs):
        if switch.read_text() == name:
            switch.write_text("")
            raise ZeroDivisionError(name)
        return original(*args, **kwargs)

    setattr(holder, method, with_bug)


if __name__ == "__main__":
    path = Path(sys.argv.pop(1))
    for place in PLACES:
        plant(place, path)
    runpy.run_module("proxy", run_name="__main__")

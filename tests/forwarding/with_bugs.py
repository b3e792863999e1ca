"""Lifeline with bugs put in from outside: `python -m tests.forwarding.with_bugs FILE ARGUMENTS`.

While FILE holds the name of one of `PLACES`, the next call there raises.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

from tests.harness.bugs import plant

PLACES = {
    "head": "proxy.worker.attempt:Attempt.on_head",
    "parser": "proxy.apis.http:ResponseParser.on_header",
    "event": "proxy.apis.sse:EventFramer.feed",
    "fast": "proxy.worker.stream.fast_route:FastRoute.take",
    "answer": "proxy.apis.codec:Codec.read_body",
    "end": "proxy.worker.stream.relay:Relay.end",
    "record": "proxy.worker.stream.leg:ResumableLeg.add_to_transcript",
    "unread": "proxy.link.lease:Lease.record_progress",
    "keep-alive": "proxy.worker.response.response:Response._keep_alive",
    "realtime": "proxy.worker.realtime:Realtime._carry_down",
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

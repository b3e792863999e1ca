"""An engine's bytes through the real parser, relay and leg, without sockets."""

import json
from dataclasses import replace
from types import SimpleNamespace

from proxy.apis.choices import CHOICES
from proxy.config import Settings
from proxy.worker.response.buffers import Buffers, Share
from proxy.worker.stream.ask import Api, Ask
from proxy.worker.stream.choices_leg import ChoicesLeg, Plan
from proxy.worker.stream.extras import Extras
from proxy.worker.stream.leg import Terms
from proxy.worker.stream.methods import BEST, Mode
from proxy.worker.stream.record import Record
from proxy.worker.stream.relay import Relay
from proxy.worker.upstream import Connection, Request
from tests.forwarding.scripted import STREAM_HEAD

SETTINGS = Settings()


class ParsingLeg(ChoicesLeg):
    def _begin_run(self, *_):
        pass

    def lighten(self, events):
        return events


def event(api, field, text, ids, *, prompt=None, finish=None, ascii_only=False):
    said = {"delta": {field: text}} if api is Api.CHAT else {"text": text}
    choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish, "token_ids": ids}
    chunk = {"id": "c-1", "created": 1, "model": 'm"text":"', "choices": [choice]}
    chunk |= {"prompt_token_ids": prompt} if prompt else {}
    return b"data: %s\n\n" % json.dumps(chunk, separators=(",", ":"), ensure_ascii=ascii_only).encode()


class Receiver:
    """It does what an attempt does. `wire` has what the client gets."""

    def __init__(self, kind, api, fields):
        ask = Ask(api, Request("POST", b"/", b"", json.dumps(fields).encode()))
        self.record, self.wire = Record(), []
        self.parsed = 0
        self.is_broken = False
        terms = Terms(self.record, Mode.AUTO, 1 << 22, 1 << 22, lambda _: None)
        self.leg = kind(ask, terms, Plan(lambda: None, BEST, Extras.choose(ask, BEST)))
        share = Share(Buffers(SimpleNamespace(settings=SETTINGS)), lambda: None)
        self.relay = Relay(CHOICES, self.leg, share, 1 << 22)

    def on_head(self, status, headers):
        pass

    def on_body(self, data):
        if not self.relay.is_over:
            run = self.leg.run
            if sent := self.relay.feed(data):
                self.wire.append(sent)
            self.parsed += run is None or run is not self.leg.run
        if self.relay.is_over:
            self.leg.end_run()

    def on_break(self, detail, *, stale):
        self.is_broken = True

    def on_end(self, *, by_close):
        pass

    def on_crash(self, error):
        raise error

    def result(self):
        self.leg.end_run()
        return b"".join(self.wire), replace(self.record, sent_at=None), self.relay.failure, self.is_broken


def relay(kind, api, fields, reads):
    receiver = Receiver(kind, api, fields)
    connection = Connection(SimpleNamespace(prefix=b"", authority=b"engine"))
    connection.connection_made(
        SimpleNamespace(writelines=lambda _: None, abort=lambda: None, get_write_buffer_size=lambda: 1)
    )
    connection.start(Request("POST", b"/", b"", b""), receiver)
    for data in (STREAM_HEAD, *reads):
        connection.data_received(data)
    return receiver

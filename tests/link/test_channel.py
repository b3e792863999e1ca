"""Frames on a channel, whatever pieces the socket makes of them."""

import asyncio
from unittest.mock import Mock

import pytest
from msgspec import Struct

from proxy.link.channel import Channel, Handlers


class Note(Struct):
    text: str


class Unknown(Struct):
    """A later release's."""


class End:
    def __init__(self, *, is_open=True):
        self.heard, self.written, self.handlers = [], [], Handlers()
        self.handlers.on(Note, lambda note: self.heard.append(note.text))
        self.channel = Channel(self.handlers, Mock())
        self.transport = Mock(write=self.written.append, is_closing=bool, get_write_buffer_size=int)
        if is_open:
            self.channel.connection_made(self.transport)

    async def say(self, *messages):
        """In one turn of the event loop."""
        for message in messages:
            self.channel.send(message)
        await asyncio.sleep(0)


def heard_from(*pieces):
    receiver = End()
    for piece in pieces:
        receiver.channel.data_received(piece)
    return receiver.heard


async def test_each_turn_is_one_frame_which_is_heard_whole_or_not_yet():
    sender = End()
    await sender.say(Note("a"), Note("b" * 300))
    await sender.say(Note("c"))
    first, second = sender.written
    stream, said = first + second, ["a", "b" * 300, "c"]
    for cut in range(len(stream)):
        assert heard_from(stream[:cut]) == (said[:2] if cut >= len(first) else [])
        assert heard_from(stream[:cut], stream[cut:]) == said


async def test_an_unknown_kind_or_field_is_passed_over():
    class Later(Struct):
        text: str
        novelty: int

    Later.__name__, sender = "Note", End()
    await sender.say(Unknown(), Later("a", 1))
    assert heard_from(*sender.written) == ["a"]


async def test_a_handler_that_fails_is_reported_and_the_rest_of_the_frame_is_heard():
    sender, receiver, errors = End(), End(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context["exception"]))
    receiver.handlers.on(Unknown, lambda _: 1 / 0)
    await sender.say(Unknown(), Note("a"))
    receiver.channel.data_received(*sender.written)
    assert (receiver.heard, list(map(type, errors))) == (["a"], [ZeroDivisionError])


@pytest.mark.parametrize(("bound", "expected"), [(1000, ["a", "b"]), (1, ["a"])])
async def test_what_is_said_before_it_opens_is_kept_within_a_bound(monkeypatch, bound, expected):
    monkeypatch.setattr("proxy.link.channel.MAX_UNSENT", bound)
    sender = End(is_open=False)
    await sender.say(Note("a"), Note("b"))
    sender.channel.connection_made(sender.transport)
    assert heard_from(*sender.written) == expected


async def test_one_that_is_closed_while_it_opens_does_not_stay_open():
    sender = End(is_open=False)
    await sender.say(Note("a"))
    sender.channel.close()
    sender.channel.connection_made(sender.transport)
    sender.transport.close.assert_called_once()
    assert heard_from(*sender.written) == ["a"]

"""A codec is all that a new API needs. This one is made up, and the stream code has never heard of it."""

from proxy.apis.codec import ABORTED, Meaning, ResumableCodec
from proxy.apis.events import TEXT, Delta, Event, Kind, Usage
from proxy.apis.parsed_request import NewPrompt, ParsedRequest
from proxy.apis.routes import Route, Task
from proxy.worker.stream import Mode
from tests.resume.token_relay import encode, follow

CALL = (Kind.CALL_ARGUMENTS,)


class TaleRequest(ParsedRequest):
    def __init__(self, request):
        super().__init__(request)
        self.can_be_continued = not self.sets("in_one_go")
        self.max_tokens = self.read("words")

    def text_is_safe(self, delivered, engine):
        return delivered.is_counted

    async def prompt_from_text(self, answer, prompt_tokens, engine, tokenize):
        return NewPrompt({"opening": self.read("opening") + answer}, limit_fields=["words"])


class Tales(ResumableCodec):
    path = "/v1/tales"
    request_type = TaleRequest
    token_keys = ("say", "ids")

    def _read_payload(self, document):
        if "over" in document:
            return Meaning.END if document["over"] == "well" else ABORTED
        return Meaning.OUTPUT

    def decode(self, document):
        if "over" in document:
            return Event([], usage=Usage(document["read"], document["told"]))
        parts = {TEXT: document["say"]} if "say" in document else {CALL: document["do"]}
        return Event([Delta(parts, token_ids=document["ids"])])

    def encode(self, event, document, leg):
        document["tale"] = leg.notes.setdefault("tale", document["tale"])
        if event.usage:
            document.update(read=event.usage.prompt, told=event.usage.completion)
        else:
            [document["say" if "say" in document else "do"]] = event.deltas[0].parts.values()
        return True


def begin(mode=None, **fields):
    codec = Tales()
    route = Route(codec.path, codec, Task.GENERATE)
    return follow(codec.path, {"opening": "Once", "words": 20, **fields}, route=route, mode=mode)


def tell(tale, numbers, key="say"):
    return [encode({"tale": tale, key: f" w{n}", "ids": [n]}) for n in numbers]


def end(tale, read, told, how="well"):
    return encode({"tale": tale, "over": how, "read": read, "told": told})


WHOLE = b"".join([*tell("first", range(10)), end("first", 1, 10)])


def test_its_stream_goes_on_from_the_cut():
    followed = begin().feed(*tell("first", range(4)), end("first", 1, 4, "badly"))
    assert (followed.relay.failure, followed.stream.why_it_cannot_go_on()) == (ABORTED, None)

    assert followed.next_relay() == {"stream": True, "opening": "Once w0 w1 w2 w3", "words": 16}
    followed.feed(*tell("second", range(4, 10)), end("second", 5, 6))

    assert (followed.wire, followed.relay.is_complete, followed.resumes) == (WHOLE, True, [("text", "ok")])
    assert followed.counts["fast"] == 8


def test_its_stream_is_replayed():
    followed = begin(temperature=0, in_one_go=True).feed(*tell("first", range(4)))
    assert followed.next_relay()["opening"] == "Once"
    followed.feed(*tell("second", range(10)), end("second", 1, 10))
    assert (followed.wire, followed.resumes) == (WHOLE, [("replay", "ok")])


def test_a_replay_that_differs_never_reaches_the_client():
    followed = begin(temperature=0, in_one_go=True).feed(*tell("first", range(4)))
    followed.next_relay()
    followed.feed(*tell("second", [0, 1, 7, 8, 9]))
    assert followed.relay.mismatch
    assert followed.wire == b"".join(tell("first", range(4)))


def test_its_tool_calls_are_withheld_and_so_is_what_could_not_be_resumed():
    followed = begin().feed(*tell("first", range(2)), *tell("first", range(2, 5), "do"))
    assert followed.wire == b"".join(tell("first", range(2)))
    assert followed.next_relay()["words"] == 18

    followed = begin(Mode.HOLD, in_one_go=True).feed(*tell("first", range(10)))
    assert followed.wire == b""
    assert followed.feed(end("first", 1, 10)).wire == WHOLE

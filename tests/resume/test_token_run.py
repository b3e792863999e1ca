"""Tokens that pass unparsed must leave the client and the record as parsing them would."""

from hypothesis import given
from hypothesis import strategies as st

from proxy.worker.stream.ask import Api
from proxy.worker.stream.choices_leg import ChoicesLeg
from tests.forwarding.raw_http import chunk
from tests.resume.token_relay import ParsingLeg, event, relay

TEXTS = st.sampled_from([" a", "漢", '"', "\\", "\n", "", "\x01", '","token_ids":[7]', "x" * 200, "[DONE]"])
TOKENS = st.fixed_dictionaries(
    {
        "field": st.sampled_from(["content", "content", "content", "reasoning"]),
        "text": TEXTS,
        "ids": st.lists(st.integers(0, 200_000), min_size=1, max_size=3),
        "finish": st.sampled_from([None] * 12 + ["stop", "abort"]),
        "ascii_only": st.booleans(),
    }
)
FIELDS = st.fixed_dictionaries(
    {}, optional={"max_tokens": st.integers(1, 30), "return_token_ids": st.booleans()}
)


def regroup(pieces, data):
    """Each stays whole, is split, or joins the one before."""
    groups = [b""]
    for each in pieces:
        cut = data.draw(st.sampled_from([0] * 8 + [1, 50, len(each) - 1, len(each)]))
        groups[-1] += each[:cut]
        groups.append(each[cut:])
    return [group for group in groups if group]


@given(
    st.sampled_from([Api.CHAT, Api.COMPLETIONS]), FIELDS, st.lists(TOKENS, min_size=5, max_size=25), st.data()
)
def test_a_run_changes_nothing(api, fields, tokens, data):
    events = [event(api, "content", "Hi", [1], prompt=[5, 6, 7]), *(event(api, **token) for token in tokens)]
    reads = regroup(map(chunk, regroup(events, data)), data)
    assert relay(ChoicesLeg, api, fields, reads).result() == relay(ParsingLeg, api, fields, reads).result()


def test_few_events_of_a_plain_answer_are_parsed():
    for api, field in (Api.CHAT, "content"), (Api.CHAT, "reasoning"), (Api.COMPLETIONS, "text"):
        reads = [chunk(event(api, field, f" 漢\n{number}", [number])) for number in range(1200)]
        receiver = relay(ChoicesLeg, api, {}, reads)
        assert (receiver.result()[1].ids(), receiver.parsed) == (list(range(1200)), 3)


def test_the_fast_route_takes_only_the_next_whole_chunk_of_its_own_stream():
    token = event(Api.CHAT, "content", "a", [1])
    for odd in (
        [chunk(token).replace(b"%x" % len(token), b"%x" % (len(token) + 1), 1), chunk(token)],
        [chunk(token.replace(b"c-1", b"c-2").replace(b"choices", b"Choices"))],
        [chunk(token) + b"1", chunk(token)],
        [b"%x\r\n" % (len(token) + len(chunk(token))), token, chunk(token), b"\r\n"],
    ):
        reads = [chunk(token)] * 4 + odd
        assert (
            relay(ChoicesLeg, Api.CHAT, {}, reads).result() == relay(ParsingLeg, Api.CHAT, {}, reads).result()
        )


def test_text_that_is_not_utf8_ends_the_record_and_not_the_stream():
    reads = [chunk(event(Api.CHAT, "content", text, [1]).replace(b"?", b"\xff")) for text in "ab?"]
    sent, record, failure, _ = relay(ChoicesLeg, Api.CHAT, {}, reads).result()
    assert (sent.count(b"data:"), bool(record.why_lost), failure) == (3, True, None)

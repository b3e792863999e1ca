"""Event framing, however the bytes were split."""

from itertools import accumulate, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.apis import sse

LINE = st.text('ab :{}"灯🦜\u2028\x85\x0b\x0c', max_size=6).map(str.encode)
NEWLINE = st.sampled_from([b"\n", b"\r\n"])


@st.composite
def events(draw):
    """An event's bytes, and its data."""
    lines = draw(st.lists(LINE, max_size=3))
    other = draw(st.sampled_from([b": data: a comment", b"event: data:", b"id: 1"]))
    fields = [b"data: " + line for line in lines]
    if not fields or draw(st.booleans()):
        fields.insert(0, other)
    return b"".join(field + draw(NEWLINE) for field in [*fields, b""]), b"\n".join(lines) if lines else None


@settings(max_examples=200)
@given(st.lists(events(), min_size=1, max_size=5), st.data())
def test_each_event_is_released_by_its_last_byte_and_no_sooner(made, data):
    whole = b"".join(raw for raw, _ in made)
    ends = [0, *accumulate(len(raw) for raw, _ in made)]
    cuts = data.draw(st.sets(st.integers(0, len(whole))) | st.just(set(range(len(whole)))))
    framer, found = sse.EventFramer(), []

    for start, end in pairwise(sorted({0, *cuts, len(whole)})):
        found += sse.split_events(framer.feed(whole[start:end]))
        released = max(boundary for boundary in ends if boundary <= end)
        assert (b"".join(found), framer.buffered) == (whole[:released], end - released)

    assert [(raw, sse.data_of(raw)) for raw in found] == made


@given(st.lists(st.lists(st.sampled_from([b"\n", b"\r", b"data:", b"\xff"])).map(b"".join)))
def test_no_byte_of_a_malformed_stream_is_lost(pieces):
    framer, whole = sse.EventFramer(), b"".join(pieces)
    released = b"".join(raw for piece in pieces for raw in sse.split_events(framer.feed(piece)))
    assert released == whole[: len(whole) - framer.buffered]


@given(st.lists(LINE, min_size=1).map(b"\n".join), st.sampled_from([None, "error"]))
def test_an_encoded_event_reads_back(data, name):
    [raw] = sse.split_events(sse.encode_event(data, name))
    assert sse.data_of(raw) == data

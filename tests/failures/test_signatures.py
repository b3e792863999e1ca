"""What each of vLLM's answers says about the engine."""

import json

import pytest

from proxy.apis.choices import CHOICES
from proxy.apis.codec import OPAQUE, Meaning
from proxy.apis.failures import FailureKind as Kind
from proxy.apis.messages import MESSAGES
from proxy.apis.responses import RESPONSES, STORED_RESPONSES
from tests.resume.token_relay import relay_after_tokens

DEATHS = [
    "Background loop has errored already.",
    "Background loop is stopped.",
    "Background loop is not running. If it was running, inspect the output (AsyncEngineDeadError).",
    "Engine loop is not running. Inspect the stacktrace to find the original error",
    "Engine loop is not running. Inspect the stacktrace to find the original error: RuntimeError('x').",
    "EngineCore encountered an issue. See stack trace (above) for the root cause.",
    "The server had an error while processing your request.",
    "AsyncEngineDeadError",
    "MQEngineDeadError: gone",
    "vllm.v1.engine.exceptions.EngineDeadError: gone",
]


def nested(message, code, kind="Error"):
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def flat(message, code):
    return {"object": "error", "message": message, "type": "Error", "param": None, "code": code}


def anthropic(message, kind):
    return {"type": "error", "error": {"type": kind, "message": message}}


def read_body(status, body, codec=CHOICES):
    return codec.read_body(status, (body if isinstance(body, str) else json.dumps(body)).encode())


def read_event(document, codec=CHOICES):
    data = json.dumps(document).encode()
    meaning = codec.read_event(data, document)
    if not isinstance(meaning, Meaning):
        assert relay_after_tokens(codec, b"data: %s\n\n" % data).failure == meaning
    return getattr(meaning, "kind", meaning)


@pytest.mark.parametrize("words", DEATHS)
def test_a_death_is_known_by_name_or_message_in_every_shape(words):
    shapes = [nested(words, 500), flat(words, 500), {"error": flat(words, 500)}, {"detail": words}]
    for shape in [*shapes, {"error": words}, anthropic(words, "api_error")]:
        for codec in (CHOICES, MESSAGES, RESPONSES, OPAQUE):
            assert [read_body(status, shape, codec).kind for status in (200, 500, 503)] == [Kind.DEAD] * 3
            assert read_event(shape, codec) is Kind.DEAD
    assert read_body(500, words).kind is Kind.DEAD
    dressed = read_body(400, flat(words, 400))
    assert (dressed.kind, dressed.claims_death) == (Kind.REJECTED, True)


@pytest.mark.parametrize("words", DEATHS)
def test_echoed_words_claim_nothing(words):
    assert read_body(404, nested(words, 404)) is None
    for status in (400, 500):
        failure = read_body(status, nested(f"Invalid input: {words}", status))
        assert not failure.claims_death
        assert "Invalid" not in failure.detail
    assert read_body(200, {"choices": [{"text": json.dumps(nested(words, 500))}]}) is None
    assert read_event({"choices": [{"delta": {"content": words}}]}) is Meaning.OUTPUT


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (500, "", Kind.ERROR),
        (500, "Internal Server Error", Kind.ERROR),
        (500, {"detail": ""}, Kind.ERROR),
        (200, {"detail": ""}, Kind.ERROR),
        (500, nested("", 500), Kind.ERROR),
        (500, nested("gone", 500, "EngineDeadError"), Kind.DEAD),
        (500, {"error": {"message": ["odd"], "code": "odd"}}, Kind.ERROR),
        (500, "[" * 10**5, Kind.ERROR),
        (502, "<html>Bad Gateway</html>", Kind.ERROR),
        (503, nested("The engine is currently busy and cannot accept new requests.", 503), Kind.BUSY),
        (503, nested("The engine has reached its prefill token backlog limit.", 503), Kind.BUSY),
        (503, anthropic("Full", "overloaded_error"), Kind.BUSY),
        (503, anthropic("Generation is paused.", "overloaded_error"), Kind.PAUSED),
        (503, nested("The engine has faulted.", 503), Kind.PAUSED),
        (503, {"error": "The model is currently scaling. Please try again later."}, Kind.PAUSED),
        (200, {"choices": [{"finish_reason": "stop"}, {"finish_reason": "abort"}]}, Kind.ABORTED),
        (200, {"choices": [{"finish_reason": "error"}]}, Kind.ERROR),
        (200, {"choices": [{"finish_reason": "repetition"}]}, None),
        (200, {"error": None, "choices": []}, None),
        (400, nested("max_tokens must be at least 1", 400), Kind.REJECTED),
        (401, {"error": "Unauthorized"}, None),
        (422, {"detail": [{"msg": "Field required"}]}, None),
        (501, nested("The model does not support Embeddings API", 501), None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_whole_answers(status, body, expected):
    assert getattr(read_body(status, body), "kind", None) is expected


def test_an_added_route_may_answer_with_a_detail():
    assert read_body(200, {"detail": "done"}, OPAQUE) is None


def test_a_cancelled_response_is_an_abort_unless_its_client_could_cancel_it():
    assert read_body(200, {"status": "cancelled"}, RESPONSES).kind is Kind.ABORTED
    assert read_body(200, {"status": "cancelled"}, STORED_RESPONSES) is None


@pytest.mark.parametrize(
    ("read", "made", "expected"), [(9, 0, Kind.ABORTED), (9, 1, Meaning.END), (0, 0, Meaning.END)]
)
def test_a_completed_response_without_a_token_was_aborted(read, made, expected):
    response = {"status": "completed", "output": [], "usage": {"input_tokens": read, "output_tokens": made}}
    assert read_event({"type": "response.completed", "response": response}, RESPONSES) is expected


@pytest.mark.parametrize(("code", "expected"), [(500, Kind.ERROR), (400, Kind.REJECTED)])
def test_the_code_inside_the_noise_of_a_messages_error_is_read(code, expected):
    noise = f"2 validation errors\n input_value={{'error': {{'message': 'En...am': None, 'code': {code}}}}}"
    assert read_event(anthropic(noise, "internal_error"), MESSAGES) is expected

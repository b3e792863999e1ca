"""Leaves a resumed response with the engine that finished it, so that Lifeline has nothing to keep.

vLLM stores only what it generates. So it gets a request with the response's id that generates nothing. The
input of that ends in the answer, which is where `previous_response_id` finds it, and its metadata holds the
response itself, which Lifeline hands out in its place.
"""

from contextlib import suppress

import msgspec

from proxy.apis.client_json import write_value
from proxy.apis.codec import Post
from proxy.apis.failures import MismatchError, parse_object
from proxy.apis.parsed_request import Document
from proxy.apis.responses.request import ResponsesRequest

_KEY = "lifeline_response"
_ANY_ID = 100  # In every vocabulary.
_NO_OUTPUT = {
    "max_output_tokens": 1,
    "logit_bias": {str(_ANY_ID): 100},
    "stop_token_ids": [_ANY_ID],
    "temperature": 0,
}
# With the same prompt, the engine finds it in its cache.
_KEPT_FIELDS = (
    "instructions",
    "previous_response_id",
    "tools",
    "reasoning",
    "chat_template_kwargs",
    "cache_salt",
)


async def store(response: Document, request: ResponsesRequest, post: Post) -> None:
    if request.read("store") is False:
        return
    # vLLM takes only the messages of a response for its history.
    answer = [item | {"status": "completed"} for item in response["output"] if item["type"] == "message"]
    fields = {name: request.read(name) for name in _KEPT_FIELDS if request.sets(name)}
    fields |= {"input": request.read_input() + answer, "request_id": response["id"], **_NO_OUTPUT}
    # In the background, it is stored at once. An engine that stores nothing, as by default, refuses it.
    fields |= {"background": True, "metadata": {_KEY: msgspec.json.encode(response).decode()}}
    with suppress(MismatchError):
        await post("/v1/responses", {name: write_value(value) for name, value in fields.items()})


def unwrap(body: bytes) -> bytes:
    match parse_object(body) if _KEY.encode() in body else None:
        case {"id": own_id, "metadata": {"lifeline_response": str(text)}}:
            if (parse_object(inner := text.encode()) or {}).get("id") == own_id:
                return inner
    return body

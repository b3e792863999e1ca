"""Names a request by what it asks, so that a client's retry is known for the same request."""

import hashlib
import re

from proxy.apis.client_json import read_fields, read_value, write_value
from proxy.apis.http import Request
from proxy.apis.intent import is_unwieldy
from proxy.apis.nesting import UNREADABLE

_IGNORED = ("request_id", "stream", "stream_options", "return_token_ids")
# Larger values are hashed as they came: parsing them would hold up every stream.
_LARGEST_NORMALISED = 1024 * 1024
_MOST_FIELDS = 1000
_BOUNDARY = re.compile(rb"--[^\r\n]{1,70}(?=\r\n)")
_IGNORED_PART = re.compile(rb'name="(?:request_id|stream|stream_include_usage)"')


def fingerprint(request: Request) -> str:
    digest = hashlib.sha256(request.target.partition(b"?")[0])
    try:
        pieces = _form_pieces(request.body) if is_unwieldy(request.body) else _json_pieces(request.body)
    except UNREADABLE:
        pieces = _form_pieces(request.body)
    for piece in pieces:
        digest.update(b"%d:" % len(piece))
        digest.update(piece)
    return digest.hexdigest()[:32]


def _json_pieces(body: bytes) -> list[bytes | memoryview]:
    fields = read_fields(body)
    if len(fields) > _MOST_FIELDS:
        return [body]
    pieces: list[bytes | memoryview] = []
    for name in sorted(fields.keys() - _IGNORED):
        value = fields[name]
        if len(value) <= _LARGEST_NORMALISED:
            value = write_value(read_value(value), sort_keys=True)
        pieces += name.encode(), memoryview(value)
    return pieces


def _form_pieces(body: bytes) -> list[bytes | memoryview]:
    """Each try at a multipart upload has a new boundary."""
    boundary = _BOUNDARY.match(body)
    if boundary is None:
        return [body]
    return [part for part in body.split(boundary[0], 1000) if not _IGNORED_PART.search(part, 0, 100)]

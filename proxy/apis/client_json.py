"""A client's JSON, read as vLLM reads it.

vLLM uses the standard library, which takes more than msgspec does: NaN and Infinity, halves of surrogate
pairs, numbers of any size, a byte order mark, UTF-16 and UTF-32. Only such bodies pay for the difference.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from proxy.apis.nesting import check_depth

Shape = TypeVar("Shape")
WORDS_FOR_TRUE = ("true", "t", "yes", "y", "on", "1")

# Each is as long as what it hides, and is valid wherever that is, inside a string or outside.
_MASKS = {b"NaN": b"0.0", b"Infinity": b"0.000000", rb"\ud": rb"\uc", rb"\uD": rb"\uc", b"\xed": b"\xec"}
_decoder_of: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)  # Making one is slow.


def split(data: bytes | Raw, shape: type[Shape]) -> Shape:
    """Finds the `Raw` parts of `shape`, and builds no object for what is inside them. Raises UNREADABLE.

    Text outside those parts may come out masked, so it must not be more than a keyword.
    """
    decode: Callable[[bytes | bytearray | Raw], Shape] = _decoder_of(shape).decode
    try:
        return decode(data)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):
        masked = text = _as_utf8(bytes(data))
    for odd, mask in _MASKS.items():
        masked = masked.replace(odd, mask)
    buffer = bytearray(masked)
    parts = decode(buffer)
    buffer[:] = text  # A `Raw` is a view of the buffer, so each now has the client's own bytes.
    return parts


def read_fields(body: bytes) -> dict[str, Raw]:
    """Of a repeated field, the last counts. Raises UNREADABLE."""
    return split(body, dict[str, Raw])


def read_value(raw: Raw) -> Any:
    """Raises UNREADABLE."""
    data = bytes(raw)
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        try:
            value = json.loads(data)
        except ValueError as error:
            raise msgspec.DecodeError(str(error)) from None
    check_depth(data, value)
    return value


def read_text(raw: Raw) -> str | None:
    """A name, if it is a string and not empty. Half a pair becomes `?`, which can be logged and echoed."""
    text: str = read_value(raw) if first_byte(raw) == b'"' else ""
    return text.encode(errors="replace").decode() or None


def is_true(raw: Raw) -> bool:
    """As the engine's pydantic reads it."""
    if (first := first_byte(raw)) in b"tfn[{":  # So is the empty one of a missing field.
        return first == b"t"
    value = read_value(raw)
    return bool(value.lower() in WORDS_FOR_TRUE if isinstance(value, str) else value == 1)


def write_value(value: Any, *, sort_keys: bool = False) -> Raw:
    """For what `read_value` gave. msgspec would make null of NaN, and refuse half a pair."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    return Raw(text.encode(errors="backslashreplace"))


def write_ids(ids: list[int]) -> Raw:
    """As Python objects, ids take six times the memory, for as long as they are kept."""
    return Raw(msgspec.json.encode(ids))


def write_fields(fields: Mapping[str, Any]) -> bytes:
    """A `Raw` keeps its bytes, and `msgspec.UNSET` leaves a field out."""
    return msgspec.json.encode({name: value for name, value in fields.items() if value is not msgspec.UNSET})


def first_byte(value: Raw) -> bytes:
    return bytes(memoryview(value)[:1])


def _as_utf8(data: bytes) -> bytes:
    return data.decode(json.detect_encoding(data), "surrogatepass").encode(errors="surrogatepass")

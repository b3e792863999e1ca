"""A fixed limit on JSON's depth.

The interpreter's own depends on the stack, so a value that was only just parsed could not be printed or
encoded again a few calls further down.
"""

from typing import Any

import msgspec

MAX_DEPTH = 256
UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)  # What decoding JSON can raise.


def decode_shallow(data: bytes) -> Any:
    """Raises what `msgspec.json.decode` does, and RecursionError beyond `MAX_DEPTH`."""
    value = msgspec.json.decode(data)
    check_depth(data, value)
    return value


def check_depth(data: bytes, value: Any) -> None:
    """`value` was decoded from `data`."""
    if len(data) > 2 * MAX_DEPTH and data.count(b"[") + data.count(b"{") > MAX_DEPTH and _is_deep(value):
        raise RecursionError("the JSON is nested too deeply")


def _is_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True

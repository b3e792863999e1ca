"""Reads request bodies, and refuses bad ones in the era's words."""

import json
import re
from collections.abc import Collection
from typing import TypeVar

import msgspec
from aiohttp import web

from proxy.sim.eras import Era, Json
from proxy.sim.errors import ErrorInfo, Refused

Shape = TypeVar("Shape")


def is_probe(request: web.Request) -> bool:
    """Whether Lifeline sent it on its own account, and not for a client."""
    return request.headers.get("user-agent", "").startswith("lifeline/")


async def read_json(request: web.Request, era: Era) -> Json:
    if "content-type" in request.headers and request.content_type != "application/json":
        problem = "Unsupported Media Type: Only 'application/json' is allowed"
        raise Refused(ErrorInfo(f"1 validation error:\n  {problem}", "Bad Request"))
    raw = await request.read()
    try:
        body = json.loads(raw)  # As in vLLM, it takes NaN, half a surrogate pair and UTF-16.
    except (ValueError, RecursionError):
        position, reason = _json_mistake(raw)
        problem_at = (position,)
        raise invalid(
            era, "json_invalid", problem_at, "JSON decode error", {}, ctx={"error": reason}
        ) from None
    if not isinstance(body, dict):
        raise invalid(era, "model_attributes_type", (), "Input should be a valid dictionary", body)
    return body


def convert(body: Json, shape: type[Shape], era: Era, *, legacy_fields: Collection[str] = ()) -> Shape:
    """Legacy eras refuse any field outside `legacy_fields`; later ones ignore what they do not know."""
    if era.is_legacy and legacy_fields:
        for name, value in body.items():
            if name not in legacy_fields:
                raise invalid(era, "extra_forbidden", (name,), "Extra inputs are not permitted", value)
    try:
        return msgspec.convert(body, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        place = tuple(re.findall(r"\w+", path))
        if missing := re.match(r"Object missing required field `(\w+)`", problem):
            raise invalid(era, "missing", (*place, missing[1]), "Field required", body) from None
        raise invalid(era, "value_error", place, problem, body) from None


def invalid(
    era: Era, kind: str, place: tuple[str | int, ...], message: str, given: object, **more: Json
) -> Refused:
    """A failure of vLLM's request schema."""
    if era < Era.CURRENT:
        problem = {"type": kind, "loc": ("body", *place), "msg": message, "input": given, **more}
        return Refused(ErrorInfo(str([problem]), "BadRequestError" if era.is_legacy else "Bad Request"))
    location = ".".join(map(str, ("body", *place)))
    summary = f"<dict of {len(given)} items>" if isinstance(given, dict) else given
    problem = {"type": kind, "loc": location, "msg": message, "input": summary, **more}
    return Refused(ErrorInfo(f"1 validation error:\n  {problem}", "Bad Request", param=location))


async def read_form(request: web.Request) -> dict[str, bytes]:
    """The parts of a multipart body. aiohttp's reader needs the stream, which the request record used up."""
    boundary = re.search(r'boundary="?([^";]+)', request.headers.get("content-type", ""))
    if not boundary:
        return {}
    parts = (b"\r\n" + await request.read()).split(b"\r\n--" + boundary[1].encode(errors="replace"))
    form = {}
    for part in parts[1:-1]:
        head, _, content = part.partition(b"\r\n\r\n")
        if name := re.search(rb'; *name="?([^";\r]*)', head):
            form[name[1].decode(errors="replace")] = content
    return form


def _json_mistake(raw: bytes) -> tuple[int, str]:
    """vLLM quotes the standard library's account of it."""
    try:
        json.loads(raw)
    except json.JSONDecodeError as error:
        return error.pos, error.msg
    except (ValueError, RecursionError):
        pass
    return 0, "Expecting value"

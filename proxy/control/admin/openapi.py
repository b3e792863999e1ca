"""The OpenAPI description, made from the same table and types that the routes run on."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from proxy import __version__
from proxy.control.admin.events import TYPES
from proxy.control.admin.operations import PREFIX, Operation
from proxy.control.admin.replies import Code
from proxy.control.admin.shapes import Problem

_ALWAYS = (Code.BAD_REQUEST, Code.UNAUTHORIZED, Code.FORBIDDEN)
_INTRODUCTION = (
    "Served on the admin port. Within version 1, routes, fields, events and the values of an enumeration "
    "may be added, and none is removed or changes its meaning. Times are UTC, and durations are seconds."
)


def describe(operations: Sequence[Operation]) -> dict[str, Any]:
    used = (kind for each in operations for kind in (each.gives, each.takes) if kind)
    kinds = list(dict.fromkeys((Problem, *TYPES.values(), *used)))
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    references = dict(zip(kinds, schemas, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        at_path = paths.setdefault(PREFIX + operation.path, {})
        at_path[operation.method.lower()] = _operation(operation, references)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Lifeline admin API", "version": __version__, "description": _INTRODUCTION},
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "admin_token"}},
        },
    }


def _operation(operation: Operation, references: dict[type, Any]) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", operation.path)
    ]
    parameters += [{"name": name, "in": "query", "schema": kind} for name, kind in operation.query.items()]
    if operation.gives:
        content = _json(references[operation.gives])
    else:
        events = {name: references[kind] for name, kind in TYPES.items()}
        content = {"text/event-stream": {"schema": {"type": "string"}, "x-events": events}}
    responses = {str(operation.status): {"description": operation.summary, "content": content}}
    codes = (*_ALWAYS, *operation.refusals)
    for status in sorted({code.status for code in codes}):
        labels = " or ".join(code.label for code in codes if code.status == status)
        responses[str(status)] = {"description": labels, "content": _json(references[Problem])}
    described: dict[str, Any] = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": parameters,
        "responses": responses,
    }
    if operation.takes:
        described["requestBody"] = {"required": False, "content": _json(references[operation.takes])}
    return described


def _json(schema: object) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}

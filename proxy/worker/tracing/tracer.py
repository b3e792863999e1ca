"""What the request path tells a tracer. There is none unless tracing is on."""

from collections.abc import Mapping
from typing import Protocol

from proxy.apis.failures import Failure
from proxy.apis.http import Request
from proxy.link.backend import Backend
from proxy.worker.call import Call


class Tracer(Protocol):
    def begin_request(self, call: Call, headers: Mapping[str, str]) -> None: ...

    def begin_attempt(self, call: Call, request: Request, resume_method: str | None) -> Request:
        """Returns the request to send to `call.backend`."""

    def end_attempt(self, call: Call, backend: Backend, status: int, failure: Failure | None) -> None:
        """Also called for an attempt that found no connection, and so never began."""

    def end_request(self, call: Call) -> None: ...

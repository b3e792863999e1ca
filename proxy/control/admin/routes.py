"""The admin port's table of routes. Whatever is added here sits behind its guards."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import unquote

from aiohttp import web

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    pattern: re.Pattern[str]
    handler: Handler
    is_public: bool

    def arguments(self, request: web.BaseRequest) -> dict[str, str] | None:
        """None if the path is another route's."""
        found = self.pattern.fullmatch(request.rel_url.raw_path)
        return found and {name: unquote(value) for name, value in found.groupdict().items()}


class Routes:
    def __init__(self) -> None:
        self._routes: list[Route] = []

    def add(self, method: str, path: str, handler: Handler, *, public: bool = False) -> None:
        """A `{name}` in the path is one segment, which the handler finds in `request["name"]`.

        A public route needs no token, so it must hold no data. Of two equal routes, the later wins.
        """
        pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(path))
        self._routes.append(Route(method, re.compile(pattern), handler, public))

    def at_path_of(self, request: web.BaseRequest) -> dict[str, Route]:
        """By method."""
        return {route.method: route for route in self._routes if route.arguments(request) is not None}

"""Lists the pods that a selector finds and follows their changes. A failure removes no pod."""

import asyncio
import math
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic
from typing import Protocol

import aiohttp
from structlog.typing import FilteringBoundLogger

from proxy.control.kube.api import CALL_TIMEOUT, Api, ApiError, Query, Resource, decode
from proxy.control.kube.objects import Bookmark, Pod, PodList, Status, WatchEvent

PAGE, MAX_PODS = 250, 10_000
MAX_EVENT = 8 * 1024 * 1024
FIRST_DELAY, LONGEST_DELAY = 0.25, 5.0
# A server whose cache has stopped still ends each watch on time, and only a list shows what it missed.
WATCHES_PER_LIST = 10


class PodListener(Protocol):
    def saw_all(self, pods: list[Pod]) -> None: ...

    def saw(self, pod: Pod) -> None: ...

    def lost(self, pod: Pod) -> None:
        """It was deleted, or no longer matches."""


class PodWatch:
    def __init__(
        self, api: Api, selector: str, timeout: float, listener: PodListener, log: FilteringBoundLogger
    ) -> None:
        self.is_current = False
        self._api = api
        self._selector = selector
        self._timeout = math.ceil(timeout)
        self._listener = listener
        self._log = log
        self._version = ""
        self._complaint: str | None = None

    async def run(self) -> None:
        """Until cancelled."""
        delay = FIRST_DELAY
        while True:
            started = monotonic()
            try:
                await self._list()
                for _ in range(WATCHES_PER_LIST):
                    await self._watch()
            except ApiError as error:
                self._complain(error)
            if monotonic() - started > LONGEST_DELAY:
                delay = FIRST_DELAY
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, LONGEST_DELAY)

    async def _list(self) -> None:
        pods: list[Pod] = []
        query: dict[str, str | int] = {"labelSelector": self._selector, "limit": PAGE}
        while True:
            page = await self._api.get(Resource.PODS, PodList, query=query)
            pods += page.items or ()
            if len(pods) > MAX_PODS:
                raise ApiError(f"kubernetes.selector finds more than {MAX_PODS} pods")
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        self._version = page.metadata.resource_version
        self._listener.saw_all(pods)

    async def _watch(self) -> None:
        query: Query = {
            "labelSelector": self._selector,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": self._timeout,
        }
        # The server ends each watch itself, so one that lasts longer has stalled.
        started, deadline = monotonic(), self._timeout + min(self._timeout, CALL_TIMEOUT)
        async with self._api.exchange("GET", Resource.PODS, query=query, timeout=deadline) as response:
            self._note_current()
            async with aclosing(_lines(response)) as lines:
                async for line in lines:
                    self._take(decode(line, WatchEvent))
        await asyncio.sleep(started + FIRST_DELAY - monotonic())

    def _take(self, event: WatchEvent) -> None:
        if event.type == "ERROR":
            status = decode(event.object, Status)
            raise ApiError(f"the API server ended the watch: {status.message[:400]}", status.code)
        if event.type not in ("ADDED", "MODIFIED", "DELETED"):
            self._version = decode(event.object, Bookmark).metadata.resource_version
            return
        pod = decode(event.object, Pod)
        self._version = pod.metadata.resource_version
        if event.type == "DELETED":
            self._listener.lost(pod)
        else:
            self._listener.saw(pod)

    def _note_current(self) -> None:
        if not self.is_current:
            self._log.info("watching pods", selector=self._selector, namespace=self._api.namespace)
        self.is_current, self._complaint = True, None

    def _complain(self, error: ApiError) -> None:
        if error.status == 410:  # The version has expired, which is routine.
            return
        if str(error) != self._complaint:
            self._log.warning("cannot watch pods; keeping the last known fleet", reason=str(error))
        self.is_current, self._complaint = False, str(error)


async def _lines(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    rest = b""
    async for piece in response.content.iter_any():
        *lines, rest = (rest + piece).split(b"\n")
        if len(rest) > MAX_EVENT:
            raise ApiError(f"a pod's description is larger than {MAX_EVENT} bytes")
        for line in filter(bytes.strip, lines):
            yield line

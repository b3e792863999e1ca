"""Reads request bodies, within the limits on each and on all together."""

import asyncio

from proxy.apis.errors import Code, ProxyError
from proxy.config import LimitSettings, Live
from proxy.worker.call import Call
from proxy.worker.incoming import Incoming


class Uploads:
    def __init__(self, live: Live) -> None:
        self.bytes_held = 0
        self._live = live

    async def read(self, call: Call, request: Incoming) -> bytes:
        """Raises ProxyError. Either way, the caller must `release`."""
        limits, declared = self._live.settings.limits, request.length
        # Only bytes that have arrived are counted, or a few silent clients could claim all the room.
        self._check(declared, self.bytes_held + declared, limits)
        parts = []
        while (part := request.take()) or not request.has_arrived:
            parts.append(part := part or await self._await_more(call, request, limits))
            call.body_size += len(part)
            self.bytes_held += len(part)
            self._check(call.body_size, self.bytes_held, limits)
        if len(parts) == 1:
            return parts[0]
        body = b"".join(parts)
        await call.give_way()
        return body

    def release(self, call: Call) -> None:
        self.bytes_held -= call.body_size

    async def _await_more(self, call: Call, request: Incoming, limits: LimitSettings) -> bytes:
        # A drip of bytes would otherwise hold a connection and its memory for ever.
        earned = call.body_size / limits.min_upload_rate - call.age
        try:
            async with asyncio.timeout(limits.upload_timeout + min(earned, 0)):
                return await request.await_more()
        except TimeoutError:
            message = (
                f"The body stopped arriving for {limits.upload_timeout:g} s (limits.upload_timeout), "
                f"or came slower than {limits.min_upload_rate} bytes a second (limits.min_upload_rate)."
            )
            raise ProxyError(Code.REQUEST_TIMEOUT, message) from None

    def _check(self, size: int, total: int, limits: LimitSettings) -> None:
        if size > limits.max_body:
            message = f"The body is larger than {limits.max_body} bytes (limits.max_body)."
            raise ProxyError(Code.REQUEST_TOO_LARGE, message)
        if size and total > limits.max_total_bodies:
            message = "Lifeline holds as many bytes of requests as it may (limits.max_total_bodies)."
            raise ProxyError(Code.OVERLOADED, message, 1)

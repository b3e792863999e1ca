"""Real load, for the tests of what operators are told about it."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

_REQUESTS = b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n" * 20
_CONNECTIONS = 50


@asynccontextmanager
async def saturated(proxy):
    """Keeps its one worker busy. Pipelined requests cost the worker far more than they cost the test."""
    address = urlsplit(proxy.url)

    async def keep_asking():
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            while True:
                writer.write(_REQUESTS)
                answers = b""
                while answers.count(b"HTTP/1.1 200") < _REQUESTS.count(b"GET"):
                    answers += await reader.read(2**16) or await reader.readexactly(1)
        finally:
            writer.close()

    tasks = [asyncio.create_task(keep_asking()) for _ in range(_CONNECTIONS)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

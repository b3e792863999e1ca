"""Turns the address of a name with several records into the address of each engine."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from proxy.config.values import authority

TIMEOUT = 5.0
MAX_RECORDS = 1024

Resolve = Callable[[str], Awaitable[list[str]]]


class UnresolvedError(Exception):
    pass


async def resolve(url: str) -> list[str]:
    parts = urlsplit(url)
    try:
        async with asyncio.timeout(TIMEOUT):
            records = await asyncio.get_running_loop().getaddrinfo(
                parts.hostname, parts.port, type=socket.SOCK_STREAM
            )
    except TimeoutError:
        raise UnresolvedError(f"no answer in {TIMEOUT:g}s") from None
    except OSError as error:
        raise UnresolvedError(error.strerror) from None
    # An engine with an address of each family is still one engine.
    records = [record for record in records if record[0] == socket.AF_INET] or records
    hosts = sorted({str(record[4][0]) for record in records})[:MAX_RECORDS]
    return [parts._replace(netloc=authority(host, parts.port or 0)).geturl() for host in hosts]

"""Keeps the work on one large body from holding up every stream."""

import asyncio

LARGE_BODY = 1024 * 1024


async def yield_if_large(body: bytes) -> None:
    """Call it between two passes over the body."""
    if len(body) > LARGE_BODY:
        await asyncio.sleep(0)

"""Responses for coroutines, out of the callbacks that servables use."""

import asyncio
from collections.abc import AsyncGenerator

from serve_app.core.messages import Request, Response, Servable


async def responses_to(request: Request, servable: Servable) -> AsyncGenerator[Response]:
    """Every response, which the caller acknowledges. Closing this early cancels the request."""
    arrived: asyncio.Queue[Response] = asyncio.Queue()
    servable.submit(request, arrived.put_nowait)
    final = False
    try:
        while not final:
            response = await arrived.get()
            final = response.final
            yield response
    finally:
        if not final:
            request.cancel()

"""Responses for coroutines, out of the callbacks that servables use."""

import asyncio
from collections.abc import AsyncGenerator

from serve_app.core.messages import Request, Response, Servable


async def response_to(request: Request, servable: Servable) -> Response:
    """The one response of a model that is not decoupled. Cancelling this cancels the request."""
    answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    def respond(response: Response) -> None:
        if not answer.done():
            answer.set_result(response)

    servable.submit(request, respond)
    try:
        return await answer
    except asyncio.CancelledError:
        request.cancel()
        raise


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

"""The routes `generate` and `generate_stream`."""

import contextlib
from collections.abc import Callable, Coroutine

from serve_app.core import offload
from serve_app.core.awaiting import responses_to
from serve_app.core.errors import RequestError
from serve_app.core.messages import Request
from serve_app.frontends.http.exchange import EVENTS, Exchange, error_body, fail, status_of
from serve_app.protocol import generate
from serve_app.routing.served_model import Destination

Answer = Callable[[Exchange, Destination, Request], Coroutine[None, None, None]]


async def answer_once(exchange: Exchange, to: Destination, request: Request) -> None:
    """Answer `generate`. A decoupled model may serve it too, by sending one response."""
    replies = []
    async with contextlib.aclosing(responses_to(request, to.servable)) as responses:
        async for response in responses:
            model = response.answered_by or to.model
            if response.error is not None:
                fail(exchange, response.error)
                return
            if not (model.decoupled and response.is_bare_end):
                replies.append(await offload.run(generate.encode, model, request.id, response))
            if len(replies) > 1:
                break
    if len(replies) != 1:
        gave = f"model {model.name!r} gave {'more' if replies else 'none'}"
        raise RequestError(f"generate needs one response, but {gave}; use generate_stream")
    exchange.respond(200, replies)


async def answer_with_events(exchange: Exchange, to: Destination, request: Request) -> None:
    """Answer `generate_stream`. The first response sets the status; a later error is an event."""
    connection = exchange.connection
    async with contextlib.aclosing(responses_to(request, to.servable)) as responses:
        async for response in responses:
            model = response.answered_by or to.model
            error = response.error
            try:
                if error is None:
                    event = await offload.run(generate.encode, model, request.id, response)
            except RequestError as unsendable:
                error = unsendable
            exchange.start_stream(status_of(error) if error else 200, EVENTS)
            if not (model.decoupled and response.is_bare_end):
                event = error_body(str(error)) if error else event
                await connection.stream(exchange, b"data: %b\n\n" % event)
            if not response.final:
                request.acknowledge()
    connection.end_stream(exchange)

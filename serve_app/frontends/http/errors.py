"""Errors as HTTP answers."""

from collections.abc import Coroutine
from typing import Any

from serve_app.core.errors import Code, RequestError
from serve_app.core.log import for_client
from serve_app.core.tasks import spawn
from serve_app.frontends.http.exchange import Exchange

_STATUSES = {Code.INTERNAL: 500, Code.NOT_FOUND: 404, Code.UNAVAILABLE: 503, Code.UNSUPPORTED: 501}


def status_of(error: RequestError) -> int:
    return _STATUSES.get(error.code, 400)


def fail(exchange: Exchange, raised: Exception) -> None:
    error = for_client(raised)
    exchange.fail(status_of(error), str(error))


def in_background(exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
    """Answer from a task, which is cancelled if the client leaves."""

    async def guarded() -> None:
        try:
            await work
        except Exception as error:
            fail(exchange, error)

    task = spawn(guarded())
    task.add_done_callback(lambda _: work.close())  # In case it never began.
    exchange.on_abort = task.cancel

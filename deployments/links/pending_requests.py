"""The requests that a caller holds while a model scales up from zero replicas."""

import asyncio
from collections.abc import Awaitable, Callable

from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Request, Respond, cancellation, failure
from serve_app.core.tasks import spawn
from serve_app.core.tensors import byte_size

_RETRY_S = 0.1
"""The pause before asking again, if the replica that woke has not become reachable."""


class PendingRequests:
    def __init__(
        self, model: str, limits: tuple[int, int], wake: Callable[[], Awaitable[None]]
    ) -> None:
        """`limits` bound the requests and their bytes. `wake` returns when there is a replica."""
        self._model = model
        self._limits = limits
        self._wake = wake
        self._waiting: dict[Request, Respond] = {}
        self._bytes = 0
        self._waking: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def hold(self, request: Request, respond: Respond) -> None:
        count, size = len(self._waiting), _size(request)
        if count >= self._limits[0] or (count and self._bytes + size > self._limits[1]):
            respond(failure(f"the queue of {self._model!r} is full", Code.UNAVAILABLE))
            return
        self._waiting[request] = respond
        self._bytes += size
        request.holder = self
        if self._waking is None or self._waking.done():
            self._waking = spawn(self._keep_waking())

    def take_all(self) -> dict[Request, Respond]:
        waiting, self._waiting, self._bytes = self._waiting, {}, 0
        return waiting

    def reject_all(self, cause: str) -> None:
        for respond in self.take_all().values():
            respond(failure(cause, Code.UNAVAILABLE))

    async def _keep_waking(self) -> None:
        while self._waiting:
            try:
                await self._wake()
            except RequestError as error:
                self.reject_all(str(error))
            await asyncio.sleep(_RETRY_S)

    def cancel(self, request: Request) -> None:
        if (respond := self._waiting.pop(request, None)) is not None:
            self._bytes -= _size(request)
            respond(cancellation())

    def acknowledge(self, request: Request) -> None:
        pass


def _size(request: Request) -> int:
    return sum(map(byte_size, request.inputs.values()))

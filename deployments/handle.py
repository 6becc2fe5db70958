"""The Python API on a running cluster. Its calls go to an ingress, through a Serve handle."""

import asyncio
import dataclasses
from typing import Any

import numpy as np
import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from deployments.links.wire import LARGE_TENSOR_BYTES
from serve_app.api.client import Client
from serve_app.api.values import to_array
from serve_app.errors import Code, RequestError, describe
from serve_app.messages import Request, Respond, cancellation, failure
from serve_app.tasks import spawn
from serve_app.tensors import Stored, Tensor

_EXIT_TIMEOUT_S = 30


def connect(application: str = "manta") -> "Handle":
    """A handle to the Manta that runs as that Serve application. Ray must be connected."""
    return Handle(application)


class Handle(Client):
    """It can be passed to a task or a deployment."""

    def __init__(self, application: str) -> None:
        try:
            way = _ThroughServe(serve.get_app_handle(application))
        except RayServeException as error:
            raise RequestError(f"cannot reach {application!r}: {error}", Code.UNAVAILABLE) from None
        super().__init__(_EXIT_TIMEOUT_S)
        self._application, self._way = application, way

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._application,)

    def __del__(self) -> None:
        """A task that is given one never closes it."""
        if hasattr(self, "_way"):
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _to_tensor(self, name: str, value: Any) -> Tensor:
        """A large array goes by reference, and is read only by the replica that runs it."""
        reference = value if isinstance(value, ray.ObjectRef) else None
        found = value if reference is None else ray.get(reference)  # In place, for its shape.
        array = to_array(name, found)
        if array.nbytes < LARGE_TENSOR_BYTES or array.dtype.hasobject:
            return array
        if reference is None or not isinstance(found, np.ndarray):
            reference = ray.put(array)
        return Stored(array.dtype, array.shape, array.nbytes, reference)


class _ThroughServe:
    def __init__(self, ingress: Any) -> None:
        self._ask = ingress.ask
        self._infer = ingress.options(stream=True).infer
        self._calls: dict[Request, asyncio.Task[None]] = {}

    def submit(
        self, name: str, version: str, request: Request, stream: bool, respond: Respond
    ) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self._calls[request]
            if task.cancelled():
                respond(cancellation())

        sent = dataclasses.replace(request)
        self._calls[request] = spawn(self._relay((name, version, sent, stream), respond))
        self._calls[request].add_done_callback(finished)
        request.holder = self

    async def _relay(self, arguments: tuple[Any, ...], respond: Respond) -> None:
        responses = self._infer.remote(*arguments)
        try:
            async for response in responses:
                respond(response)
        except asyncio.CancelledError:
            responses.cancel()
            raise
        except Exception as error:
            respond(failure(f"the ingress did not answer: {describe(error)}", Code.UNAVAILABLE))

    def cancel(self, request: Request) -> None:
        if request in self._calls:
            self._calls[request].cancel()

    def acknowledge(self, request: Request) -> None:
        """Serve's streams have no way to slow their sender."""

    async def ask(self, question: str, *args: Any) -> Any:
        try:
            answer = await self._ask.remote(question, *args)
        except Exception as error:
            message = f"the ingress did not answer: {describe(error)}"
            raise RequestError(message, Code.UNAVAILABLE) from None
        if isinstance(answer, RequestError):
            raise answer
        return answer

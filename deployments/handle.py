"""The Python API on a running cluster. Its calls go to an ingress, through a Serve handle."""

import asyncio
import copy
from typing import Any

import numpy as np
import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from serve_app.api.client import Client
from serve_app.api.values import to_array
from serve_app.core.errors import Code, RequestError, describe
from serve_app.core.messages import Request, Respond, cancellation, failure
from serve_app.core.tasks import spawn
from serve_app.core.tensors import LARGE_TENSOR_BYTES, Stored, Tensor

_EXIT_TIMEOUT_S = 30


def connect(application: str = "manta") -> "Handle":
    """A handle to the Manta that runs as that Serve application. Ray must be connected."""
    return Handle(application)


class Handle(Client):
    """A client of a running cluster. It can be passed to a Ray task or a deployment."""

    def __init__(self, application: str) -> None:
        try:
            service = _IngressStub(serve.get_app_handle(application))
        except RayServeException as error:
            raise RequestError(f"cannot reach {application!r}: {error}", Code.UNAVAILABLE) from None
        super().__init__(_EXIT_TIMEOUT_S)
        self._application, self._service = application, service

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._application,)

    def __del__(self) -> None:
        """Stop the handle's loop, since a task that is given a handle never closes it."""
        if hasattr(self, "_service"):
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _to_tensor(self, name: str, value: Any) -> Any:
        """An object ref stays as it is, to be waited for on the handle's own loop."""
        return value if isinstance(value, ray.ObjectRef) else _for_sending(name, value)


def _for_sending(name: str, value: Any, reference: Any = None) -> Tensor:
    """A large array goes by reference, and is read only by the replica that runs it."""
    array = to_array(name, value)
    if array.nbytes < LARGE_TENSOR_BYTES or array.dtype.hasobject:
        return array
    if reference is None or not isinstance(value, np.ndarray):
        reference = ray.put(array)
    return Stored(array.dtype, array.shape, array.nbytes, reference)


async def _resolve(inputs: dict[str, Any]) -> None:
    """Put a tensor in the place of each object ref."""
    for name, reference in inputs.items():
        if isinstance(reference, ray.ObjectRef):
            try:
                # Ray fails to hand a value to a future that was cancelled.
                value = await asyncio.shield(reference)  # In place, for its shape.
            except Exception as error:
                cause = describe(getattr(error, "cause", None) or error)
                raise RequestError(f"the object ref of input {name!r} failed: {cause}") from None
            inputs[name] = _for_sending(name, value, reference)


class _IngressStub:
    def __init__(self, ingress: Any) -> None:
        self._call_method = ingress.call_method
        self._infer = ingress.options(stream=True).infer
        self._calls: dict[Request, asyncio.Task[None]] = {}

    def submit(
        self, name: str, version: str, request: Request, stream: bool, respond: Respond
    ) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self._calls[request]
            if task.cancelled():
                respond(cancellation())

        sent = copy.copy(request)
        self._calls[request] = spawn(self._relay(name, version, sent, stream, respond))
        self._calls[request].add_done_callback(finished)
        request.holder = self

    async def _relay(
        self, name: str, version: str, request: Request, stream: bool, respond: Respond
    ) -> None:
        try:
            await _resolve(request.inputs)
        except RequestError as error:
            respond(failure(str(error), error.code))
            return
        responses = self._infer.remote(name, version, request, stream)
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

    async def call_method(self, method: str, *args: Any) -> Any:
        try:
            answer = await self._call_method.remote(method, *args)
        except Exception as error:
            message = f"the ingress did not answer: {describe(error)}"
            raise RequestError(message, Code.UNAVAILABLE) from None
        if isinstance(answer, RequestError):
            raise answer
        return answer

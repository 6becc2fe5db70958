"""The calls of the Python API, the same for a server in this process and for a cluster."""

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, Self, TypeVar

import uvloop

from serve_app.api.calls import Call, ResponseQueue, Stream
from serve_app.api.values import Request, Result, buffers_of, to_array, to_message
from serve_app.core import messages
from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Respond, Response, failure
from serve_app.core.tasks import Notifier
from serve_app.core.tensors import Tensor

T = TypeVar("T")


class ServiceStub(Protocol):
    """An `InferenceService`, or a proxy for one. Its methods are called on the client's loop."""

    def submit(
        self, name: str, version: str, request: messages.Request, stream: bool, respond: Respond
    ) -> None: ...

    async def call_method(self, method: str, *args: Any) -> Any: ...


class Client:
    """The Python API's calls, for any thread. Every failure of a call is a RequestError."""

    _service: ServiceStub

    def __init__(self, exit_timeout_s: float) -> None:
        self._exit_timeout_s = exit_timeout_s
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="manta", daemon=True)
        self._thread.start()
        self._callbacks = ThreadPoolExecutor(1, "manta-callbacks")
        self._unfinished: dict[messages.Request, Respond] = {}
        self._answered = Notifier()
        self._closing = threading.Lock()
        self._closed = False

    # Inference. Each takes a Request, or the arguments of one.

    def infer(
        self,
        request: Request | str,
        inputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **fields: Any,
    ) -> Result:
        """Wait for a result. After `timeout` seconds, cancel the request and raise TimeoutError."""
        call = self.submit(request, inputs, **fields)
        try:
            return call.result(timeout)
        finally:
            call.cancel()

    async def infer_async(
        self, request: Request | str, inputs: Mapping[str, Any] | None = None, **fields: Any
    ) -> Result:
        return await self.submit(request, inputs, **fields)

    def submit(
        self, request: Request | str, inputs: Mapping[str, Any] | None = None, **fields: Any
    ) -> Call:
        request = as_request(request, inputs, fields)
        message = to_message(request, self._to_tensor)
        call = Call(message, buffers_of(request), self._on_loop, self._callbacks)
        self._send(request, message, False, call._receive)
        return call

    def stream(
        self, request: Request | str, inputs: Mapping[str, Any] | None = None, **fields: Any
    ) -> Stream:
        request = as_request(request, inputs, fields)
        if request.into:
            raise RequestError("a stream takes no buffers: each result would overwrite the last")
        message, responses = to_message(request, self._to_tensor), ResponseQueue()
        self._send(request, message, True, responses.receive)
        return Stream(message, responses, self._on_loop)

    # Metadata and model control. Each gives what the HTTP route of that name does.

    def is_ready(self, model: str = "", version: int | str = "") -> bool:
        """Whether a model is ready or, with no name, the server."""
        return bool(self._call_method("is_ready", model, str(version)))

    def metadata(self, model: str = "", version: int | str = "") -> dict[str, Any]:
        return dict(self._call_method("metadata", model, str(version)))

    def config(self, model: str, version: int | str = "") -> dict[str, Any]:
        return dict(self._call_method("config", model, str(version)))

    def statistics(self, model: str = "", version: int | str = "") -> list[dict[str, Any]]:
        return list(self._call_method("statistics", model, str(version)))

    def index(self) -> list[dict[str, str]]:
        return list(self._call_method("index"))

    def load(
        self,
        model: str,
        config: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Load or reload a model. `files` are by their paths in the model's folder."""
        given: dict[str, object] = {f"file:{path}": data for path, data in (files or {}).items()}
        if config is not None:
            given["config"] = json.dumps(config)
        self._call_method("load", model, given)

    def unload(self, model: str, dependents: bool = False) -> None:
        self._call_method("unload", model, dependents)

    def close(self) -> None:
        """Close the client. Calls in progress get `exit_timeout_secs` to finish, and then fail."""
        with self._closing:
            closed, self._closed = self._closed, True
        if not closed:
            asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Internal.

    def _to_tensor(self, name: str, value: Any) -> Tensor:
        return to_array(name, value)

    def _on_loop(self, function: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(function)

    def _check_open(self) -> None:
        if self._closed:
            raise RequestError("it has been closed", Code.UNAVAILABLE)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._closing:
            if self._closed:
                work.close()  # Python warns of a coroutine that is dropped unstarted.
            self._check_open()
            outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        return outcome.result()

    def _call_method(self, method: str, *args: Any) -> Any:
        return self._run(self._service.call_method(method, *args))

    def _send(self, request: Request, message: messages.Request, stream: bool, to: Respond) -> None:
        def respond(response: Response) -> None:
            if message in self._unfinished:
                if response.final:
                    del self._unfinished[message]
                    self._answered.notify()
                to(response)

        arguments = (request.model, str(request.version), message, stream, respond)
        with self._closing:
            self._check_open()
            self._unfinished[message] = respond
            self._loop.call_soon_threadsafe(self._service.submit, *arguments)

    async def _finish(self) -> None:
        await self._answered.wait_until(lambda: not self._unfinished, self._exit_timeout_s)
        for message, respond in list(self._unfinished.items()):
            respond(failure("it was closed before the request finished", Code.UNAVAILABLE))
            message.cancel()
        await self._release()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _release(self) -> None:
        """Free what a subclass holds. It runs on the loop, after the last call has ended."""


def as_request(
    request: Request | str, inputs: Mapping[str, Any] | None, fields: dict[str, Any]
) -> Request:
    if isinstance(request, str):
        return Request(request, dict(inputs or {}), **fields)
    if inputs is not None or fields:
        raise TypeError("give a Request, or the arguments of one, but not both")
    return request

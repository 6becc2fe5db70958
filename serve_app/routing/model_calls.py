"""Calls from a model to other models, made from any of its threads."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from serve_app.backends.model_calls import executing
from serve_app.core.errors import RequestError
from serve_app.core.messages import Request, Respond, Response, cancellation, new_root_request_id
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import spawn
from serve_app.repository.load_override import read_override
from serve_app.routing.data_plane import DataPlane, ServedModel, cycle_error
from serve_app.telemetry.recorder import Recorder

T = TypeVar("T")

_WATCH_PERIOD_S = 0.05
_SLOW_CALL_S = 1.0
"""A call that lasts this long is checked for a cycle, and again each time that this passes."""


class ServerContext(Protocol):
    """The rest of the server, as one model sees it."""

    recorder: Recorder
    shares_process: bool
    """Whether its models are guests in a program's process."""

    async def plane(self) -> DataPlane:
        """Waits until it has routes."""

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        """Note that one model has long waited for another. Gives a cycle that this closes."""

    def model_is_stuck(self) -> None:
        """An execution has run past its timeout, and its requests have been told."""


@dataclass(eq=False)
class _Call:
    model: ServedModel
    respond: Respond
    parents: Sequence[Request]
    """The requests on whose behalf it may have been made."""
    started: float
    checked: float = 0


class ModelCaller:
    def __init__(self, id: ModelId, version: int, server: ServerContext) -> None:
        self.loop = asyncio.get_running_loop()
        self.running: Callable[[], list[Request]] | None = None
        """Gives the model's unfinished requests. It is None while the model loads."""
        self.warming_up = False
        self.recorder = server.recorder
        self.shares_process = server.shares_process
        self._id = id
        self._label = id.label(version)
        self._server = server
        self._plane: DataPlane | None = None
        self._early: list[Callable[[DataPlane], None]] = []
        self._calls: dict[Request, _Call] = {}
        self._watching = False

    def submit(
        self, name: str, version: str, request: Request, respond: Respond, stream: bool
    ) -> None:
        """Any thread may call this. `respond` is called on the event loop."""
        running = self.running() if self.running else []
        parents = [each for each in executing.get() if each in running] or running
        callers = dict.fromkeys(label for parent in parents for label in parent.callers)
        request.callers = (*callers, self._label)
        if parents:
            request.root_request_id = parents[0].root_request_id = (
                parents[0].root_request_id or new_root_request_id()
            )
        if len(parents) == 1:  # In a batch, only the model knows whose call it is.
            request.trace = request.trace or parents[0].trace
        request.by_reference = True
        route = partial(self._route, name, version, request, respond, stream, parents)
        if self.warming_up:
            self._ask(partial(_until_loaded, name))
        self.loop.call_soon_threadsafe(self._with_plane, route)

    def _with_plane(self, route: Callable[[DataPlane], None]) -> None:
        """The first calls wait for the routes, and keep their order."""
        if self._plane is not None:
            route(self._plane)
            return
        self._early.append(route)
        if len(self._early) == 1:
            spawn(self._connect())

    async def _connect(self) -> None:
        self._plane = await self._server.plane()
        while self._early:
            self._early.pop(0)(self._plane)

    def _route(
        self,
        name: str,
        version: str,
        request: Request,
        respond: Respond,
        stream: bool,
        parents: list[Request],
        plane: DataPlane,
    ) -> None:
        try:
            model = plane.find(name, version, self._id.namespace)
            if model.decoupled and not stream:
                raise RequestError(f"model {name!r} is decoupled: call it with decoupled=True")
            for input, tensor in request.inputs.items():
                model.signature.check_tensor(input, tensor)
        except RequestError as error:
            respond(Response(error=error.with_traceback(None)))
            return
        # A sequence's request goes on regardless: it may be the one that frees the slot.
        call = _Call(model, respond, () if request.correlation_id else parents, time.monotonic())
        if request.cancelled or self._is_abandoned(call):
            respond(cancellation())
            return
        self._calls[request] = call
        model.submit(request, partial(self._answered, request))
        if not self._watching:
            self._watching = True
            self.loop.call_later(_WATCH_PERIOD_S, self._watch)

    def _answered(self, request: Request, response: Response) -> None:
        call = self._calls.pop(request, None) if response.final else self._calls.get(request)
        if call is not None:
            call.respond(response)

    def _is_abandoned(self, call: _Call) -> bool:
        """Whether a client left, and nobody who may be waiting for this call is still there."""
        if not any(parent.cancelled for parent in call.parents):
            return False
        running = self.running() if self.running else []
        return all(parent.cancelled or parent not in running for parent in call.parents)

    def _watch(self) -> None:
        now = time.monotonic()
        for request, call in list(self._calls.items()):
            if self._is_abandoned(call):
                request.cancel()
            if now - max(call.started, call.checked) > _SLOW_CALL_S:
                call.checked = now
                spawn(self._break_cycle(request, call))
        self._watching = bool(self._calls)
        if self._watching:
            self.loop.call_later(_WATCH_PERIOD_S, self._watch)

    async def _break_cycle(self, request: Request, call: _Call) -> None:
        """Two requests can close a cycle between them, though neither's callers show one."""
        waited_s = time.monotonic() - call.started
        if cycle := await self._server.find_cycle(self._label, call.model.label, waited_s):
            self._answered(request, Response(error=cycle_error(cycle)))
            request.cancel()

    # These block.

    def is_ready(self, name: str, version: str) -> bool:
        return self._ask(lambda plane: plane.is_ready(name, version, self._id.namespace))

    def load(self, name: str, parameters: Mapping[str, object]) -> None:
        override = read_override(parameters)
        self._refuse_own(name)
        self._ask(lambda plane: plane.control.load(name, override))

    def unload(self, name: str, dependents: bool) -> None:
        self._refuse_own(name)
        self._ask(lambda plane: plane.control.unload(name, dependents))

    def _refuse_own(self, name: str) -> None:
        if name == self._id.name and (self.running is None or self.warming_up):
            raise RequestError("a model cannot load or unload itself while it loads")

    def _ask(self, question: Callable[[DataPlane], Awaitable[T]]) -> T:
        async def ask() -> T:
            return await question(await self._server.plane())

        return asyncio.run_coroutine_threadsafe(ask(), self.loop).result()


async def _until_loaded(name: str, plane: DataPlane) -> None:
    """A warm-up may call a model that is loading at the same time."""
    while not any(model.name == name for model in plane.models):
        rows = (await plane.monitoring.snapshot(machines=False)).rows
        if not any(row.name == name and row.state in ("LOADING", "READY") for row in rows):
            return
        await asyncio.sleep(0.2)

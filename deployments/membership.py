"""A process's line to the manager, which it holds for as long as it lives.

So a death is noticed at once, and a new manager learns what runs from the processes themselves.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray import serve

from deployments.dialogue import ManagerSide, Member, MemberSide
from deployments.links.line import Line, LineClosedError
from deployments.links.opening import dial
from deployments.store import Store
from serve_app.control.orders import Override, Row
from serve_app.errors import Code, RequestError
from serve_app.log import logger
from serve_app.tasks import spawn
from serve_app.telemetry.live import Change
from serve_app.telemetry.operations import Snapshot
from serve_app.telemetry.recorder import Recorder

P = ParamSpec("P")
T = TypeVar("T")

_RETRY_S = 0.2
_REPORT_PERIOD_S = 0.5
_GOODBYE_S = 2
_MANAGER_RETURNS_S = 60


class Membership:
    """It is this process's `Control` and `Operations` too."""

    def __init__(self, store: Store, served: MemberSide, recorder: Recorder) -> None:
        self._recorder = recorder
        context = serve.get_replica_context()
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        host = ray.util.get_node_ip_address()
        self.member = Member(context.replica_tag, context.app_name, context.rank.rank, host, gpus)
        self._line: Line | None = None
        self._staying = spawn(self._stay(store, served))

    async def _stay(self, store: Store, served: MemberSide) -> None:
        while True:
            try:
                address = await asyncio.to_thread(store.manager_address)
            except Exception as error:
                logger.debug("the manager's address cannot be read: %s", error)
            else:
                if address is not None:
                    closed = asyncio.Event()
                    line = self._line = Line(served, closed.set)
                    line.channel = dial(address, line, self.member)
                    self.report(whole=True)
                    while not closed.is_set():
                        with contextlib.suppress(TimeoutError):
                            await asyncio.wait_for(closed.wait(), _REPORT_PERIOD_S)
                        self.report()
            await asyncio.sleep(_RETRY_S)

    def report(self, whole: bool = False) -> None:
        if self._line is not None and (report := self._recorder.report(whole)):
            self._line.call(ManagerSide.report, report)

    def update(self, **changes: Any) -> asyncio.Future[None]:
        """Awaiting this tells that every caller knows, or else that there is no manager now."""
        self.member = dataclasses.replace(self.member, **changes)
        told = [self._line.call(ManagerSide.update, self.member)] if self._line else []

        async def wait() -> None:
            await asyncio.gather(*told, return_exceptions=True)

        return spawn(wait())

    async def ask(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """If the manager is replaced meanwhile, its successor is asked the same."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _MANAGER_RETURNS_S
        while loop.time() < deadline:
            if self._line is not None:
                asked = loop.time()
                try:
                    return await self._line.call(method, *args, **kwargs)
                except LineClosedError:
                    deadline += loop.time() - asked
            await asyncio.sleep(_RETRY_S / 2)
        raise RequestError("the server's manager cannot be reached", Code.UNAVAILABLE)

    async def index(self, ready_only: bool) -> list[Row]:
        return await self.ask(ManagerSide.index, ready_only)

    async def load(self, name: str, override: Override | None) -> None:
        await self.ask(ManagerSide.load, name, override)

    async def unload(self, name: str, dependents: bool) -> None:
        await self.ask(ManagerSide.unload, name, dependents)

    async def snapshot(self, machines: bool) -> Snapshot:
        return await self.ask(ManagerSide.snapshot, machines)

    async def change(self, change: Change) -> None:
        await self.ask(ManagerSide.change, change)

    async def leave(self) -> None:
        """After its last counts have arrived."""
        self.report()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.update(), _GOODBYE_S)
        self._staying.cancel()
        if self._line is not None and not self._line.channel.closed:
            self._line.channel.close()

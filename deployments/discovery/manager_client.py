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

from deployments.discovery.control_protocol import ManagerApi, Member, MemberApi
from deployments.discovery.state_store import StateStore
from deployments.links.ray_transport import dial
from deployments.links.rpc import RpcChannel, RpcClosedError
from serve_app.config.live_settings import SettingsChange
from serve_app.core.errors import Code, RequestError
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.repository.load_override import LoadOverride
from serve_app.routing.management import IndexEntry, TelemetrySnapshot
from serve_app.telemetry.recorder import Recorder

P = ParamSpec("P")
T = TypeVar("T")

_RETRY_S = 0.2
_REPORT_PERIOD_S = 0.5
_LEAVE_TIMEOUT_S = 2
_MANAGER_RETURNS_S = 60


class ManagerClient:
    """It is this process's `Control` and `Operations` too."""

    def __init__(self, store: StateStore, served: MemberApi, recorder: Recorder) -> None:
        self._recorder = recorder
        context = serve.get_replica_context()
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        host = ray.util.get_node_ip_address()
        self.member = Member(context.replica_tag, context.app_name, context.rank.rank, host, gpus)
        self._rpc: RpcChannel | None = None
        self._staying = spawn(self._stay(store, served))

    async def _stay(self, store: StateStore, served: MemberApi) -> None:
        while True:
            try:
                address = await asyncio.to_thread(store.manager_address)
            except Exception as error:
                logger.debug("the manager's address cannot be read: %s", error)
            else:
                if address is not None:
                    closed = asyncio.Event()
                    rpc = self._rpc = RpcChannel(served, closed.set)
                    rpc.channel = dial(address, rpc, self.member)
                    self.report(whole=True)
                    while not closed.is_set():
                        with contextlib.suppress(TimeoutError):
                            await asyncio.wait_for(closed.wait(), _REPORT_PERIOD_S)
                        self.report()
            await asyncio.sleep(_RETRY_S)

    def report(self, whole: bool = False) -> None:
        if self._rpc is not None and (report := self._recorder.report(whole)):
            self._rpc.call(ManagerApi.report, report)

    def update(self, **changes: Any) -> asyncio.Future[None]:
        """Awaiting this tells that every caller knows, or else that there is no manager now."""
        self.member = dataclasses.replace(self.member, **changes)
        told = [self._rpc.call(ManagerApi.update, self.member)] if self._rpc else []

        async def wait() -> None:
            await asyncio.gather(*told, return_exceptions=True)

        return spawn(wait())

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """If the manager is replaced meanwhile, its successor is asked the same."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _MANAGER_RETURNS_S
        while loop.time() < deadline:
            if self._rpc is not None:
                asked = loop.time()
                try:
                    return await self._rpc.call(method, *args, **kwargs)
                except RpcClosedError:
                    deadline += loop.time() - asked
            await asyncio.sleep(_RETRY_S / 2)
        raise RequestError("the server's manager cannot be reached", Code.UNAVAILABLE)

    async def index(self, ready_only: bool) -> list[IndexEntry]:
        return await self.call(ManagerApi.index, ready_only)

    async def load(self, name: str, override: LoadOverride | None) -> None:
        await self.call(ManagerApi.load, name, override)

    async def unload(self, name: str, dependents: bool) -> None:
        await self.call(ManagerApi.unload, name, dependents)

    async def snapshot(self, machines: bool) -> TelemetrySnapshot:
        return await self.call(ManagerApi.snapshot, machines)

    async def change(self, change: SettingsChange) -> None:
        await self.call(ManagerApi.change, change)

    async def leave(self) -> None:
        """After its last counts have arrived."""
        self.report()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.update(), _LEAVE_TIMEOUT_S)
        self._staying.cancel()
        if self._rpc is not None and not self._rpc.channel.closed:
            self._rpc.channel.close()

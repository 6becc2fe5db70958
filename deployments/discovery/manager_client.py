"""A process's connection to the manager, which it holds for as long as it lives.

So the manager notices a death at once, and a new one learns from the processes what they run.
"""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray import serve

from deployments.discovery.control_protocol import ManagerApi, Member, MemberApi
from deployments.discovery.state_store import StateStore
from deployments.ray_transport import RayTransport
from serve_app.config.live_settings import SettingsChange
from serve_app.core.errors import Code, RequestError
from serve_app.core.log import logger
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import Notifier, spawn
from serve_app.links.rpc import RpcChannel, RpcClosedError
from serve_app.repository.load_override import LoadOverride
from serve_app.routing.management import IndexEntry, TelemetrySnapshot
from serve_app.telemetry.recorder import Recorder
from serve_app.telemetry.trace_file import Record

P = ParamSpec("P")
T = TypeVar("T")

_RETRY_S = 0.2
_REPORT_PERIOD_S = 0.5
_LEAVE_TIMEOUT_S = 2
_MANAGER_RETURNS_S = 60


class ManagerClient:
    """Keeps a process connected to the manager, and is its `ModelControl` and `Monitoring`."""

    def __init__(
        self, store: StateStore, transport: RayTransport, served: MemberApi, recorder: Recorder
    ) -> None:
        self._recorder = recorder
        context = serve.get_replica_context()
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        host = ray.util.get_node_ip_address()
        self.member = Member(
            context.replica_tag,
            context.app_name,
            context.rank.rank,
            host,
            transport.node,
            os.getpid(),
            gpus,
        )
        self._rpc: RpcChannel | None = None
        self._changed = Notifier()
        self._report_period_s = _REPORT_PERIOD_S
        self._connecting = spawn(self._stay_connected(store, transport, served))

    def _is_connected(self) -> bool:
        return self._rpc is not None and not self._rpc.channel.closed

    async def _stay_connected(
        self, store: StateStore, transport: RayTransport, served: MemberApi
    ) -> None:
        while True:
            try:
                address = await asyncio.to_thread(store.manager_address)
            except Exception as error:
                logger.debug("the manager's address cannot be read: %s", error)
                address = None
            if address is not None:
                self._rpc = RpcChannel(served, self._changed.notify)
                self._rpc.channel = transport.dial(address, self._rpc, self.member)
                self._changed.notify()
                self.report(whole=True)
            while self._is_connected():
                period_s = self._report_period_s
                await self._changed.wait_until(lambda: not self._is_connected(), period_s)
                self.report()
            await asyncio.sleep(_RETRY_S)  # Ray's key-value store cannot be watched.

    def report(self, whole: bool = False) -> None:
        if self._rpc is not None and (report := self._recorder.report(whole)):
            self._rpc.call(ManagerApi.report, report).add_done_callback(self._set_report_period)

    def _set_report_period(self, wanted: asyncio.Future[float]) -> None:
        if not wanted.exception():
            self._report_period_s = max(_REPORT_PERIOD_S, wanted.result())

    def update(self, **changes: Any) -> asyncio.Future[None]:
        """Change this process's `Member`. Done when every caller knows, or there is no manager."""
        self.member = dataclasses.replace(self.member, **changes)
        updates = [self._rpc.call(ManagerApi.update, self.member)] if self._rpc else []

        async def wait() -> None:
            await asyncio.gather(*updates, return_exceptions=True)

        return spawn(wait())

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call the manager. If it is replaced meanwhile, call its successor the same way."""
        left_s: float = _MANAGER_RETURNS_S
        while left_s > 0:
            began = time.monotonic()
            connected = await self._changed.wait_until(self._is_connected, left_s)
            left_s -= time.monotonic() - began
            if connected and self._rpc is not None:
                with contextlib.suppress(RpcClosedError):
                    return await self._rpc.call(method, *args, **kwargs)
        raise RequestError("the server's manager cannot be reached", Code.UNAVAILABLE)

    async def wake(self, load_id: str) -> None:
        await self.call(ManagerApi.wake, load_id)

    async def replace_failing(self, load_id: str, replica: str) -> None:
        await self.call(ManagerApi.replace_failing, load_id, replica)

    async def index(self, ready_only: bool) -> list[IndexEntry]:
        return await self.call(ManagerApi.index, ready_only)

    async def load(self, name: str, override: LoadOverride | None) -> None:
        await self.call(ManagerApi.load, name, override)

    async def unload(self, name: str, dependents: bool) -> None:
        await self.call(ManagerApi.unload, name, dependents)

    async def describe(self, id: ModelId, version: int) -> None:
        await self.call(ManagerApi.describe, id, version)

    async def snapshot(self, for_scrape: bool) -> TelemetrySnapshot:
        return await self.call(ManagerApi.snapshot, for_scrape)

    def save_trace(self, records: list[Record]) -> None:
        if self._rpc is not None:
            self._rpc.call(ManagerApi.add_trace, records)

    async def change(self, change: SettingsChange) -> None:
        await self.call(ManagerApi.change, change)

    async def leave(self) -> None:
        """Disconnect, after this process's last counts have arrived."""
        self.report()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.update(), _LEAVE_TIMEOUT_S)
        self._connecting.cancel()
        if self._rpc is not None and not self._rpc.channel.closed:
            self._rpc.channel.close()

"""What the manager does for the process at the other end of one connection."""

import asyncio
import math
import time
from typing import Protocol

from deployments.discovery.control_protocol import Member, MemberApi, ReplicaClaim
from deployments.manager.cluster_host import ClusterHost
from deployments.manager.health_checker import HealthChecker
from deployments.manager.members import MemberConnection, MemberRegistry
from deployments.manager.monitor import Monitor
from deployments.manager.pool import Pool
from deployments.manager.pool_deployments import PoolDeployments
from deployments.manager.publisher import Publisher
from deployments.manager.state import ManagerState
from serve_app.config.live_settings import SettingsChange
from serve_app.config.model_config import ModelConfig
from serve_app.control.controller import Controller
from serve_app.core.errors import RequestError
from serve_app.core.log import logger, printable
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import spawn
from serve_app.links.channel import Channel
from serve_app.links.rpc import RpcChannel
from serve_app.repository.load_override import LoadOverride
from serve_app.routing.management import IndexEntry, TelemetrySnapshot
from serve_app.routing.wait_graph import WaitGraph
from serve_app.telemetry.counts import MetricsReport
from serve_app.telemetry.trace_file import Record

_MOST_REPORTS_A_SECOND = 400


class ManagerParts(Protocol):
    """What the `Manager` deployment has."""

    state: ManagerState
    registry: MemberRegistry
    monitor: Monitor
    health: HealthChecker
    publisher: Publisher
    waits: WaitGraph
    deployments: PoolDeployments
    host: ClusterHost
    controller: asyncio.Future[Controller]

    async def start_up_delay(self) -> str: ...


class ManagerService:
    """Implements `ManagerApi` for one ingress or replica, and notes when that process dies."""

    def __init__(self, manager: ManagerParts, channel: Channel, member: Member) -> None:
        self._manager = manager
        self._exit_announced = False
        self._joined_at = time.time()
        self._serving_since = 0.0 if member.replica else math.inf
        rpc = RpcChannel(self, self._disconnected)
        rpc.channel = channel
        self.connection = MemberConnection(member, rpc)
        manager.registry.add(self.connection)
        rpc.call(MemberApi.apply_settings, manager.monitor.live)
        pools = manager.state.pools.items()
        self._id = next((id for id, pool in pools if member.app in pool.apps), "")
        """The id of its pool."""
        if self._id:
            manager.host.replica_joined(self._id, self.connection)
        spawn(self._changed())

    @property
    def _pool(self) -> Pool | None:
        return self._manager.state.pools.get(self._id)

    async def _changed(self) -> None:
        self._manager.registry.note_change(self.connection.member.app)
        await self._manager.publisher.publish_replicas()

    def _disconnected(self) -> None:
        self._manager.registry.remove(self.connection)
        member, pool = self.connection.member, self._pool
        if pool is not None and not pool.stopping:
            if pool.is_shared and (member.replica or not member.has_loaded):
                self._manager.host.replica_died(self._id, member)
            if member.replica is not None:
                logger.warning("A replica of %s died on %s", printable(pool.label), member.host)
                pool.note_death(self._joined_at, time.monotonic() - self._serving_since)
            elif not member.has_loaded and not self._exit_announced:
                pool.note_death(self._joined_at, 0)
                cause = "its process died while loading: it crashed, exited or ran out of memory"
                pool.fail(cause)
        spawn(self._changed())
        spawn(self._manager.monitor.save())

    async def report(self, report: MetricsReport) -> float:
        member = self.connection.member
        self._manager.monitor.aggregator.receive(member.id, member.host, report)
        return len(self._manager.registry.connections) / _MOST_REPORTS_A_SECOND

    async def add_trace(self, records: list[Record]) -> None:
        self._manager.monitor.trace_files.save(self._manager.monitor.live, records)

    async def snapshot(self, for_scrape: bool) -> TelemetrySnapshot:
        rows = (await self._manager.controller).not_ready()
        return await self._manager.monitor.snapshot(self.connection.member.host, rows, for_scrape)

    async def change(self, change: SettingsChange) -> None:
        await self._manager.controller
        await self._manager.monitor.change(change)

    async def update(self, member: Member) -> None:
        has_loaded = member.replica and not self.connection.member.replica
        if has_loaded and (pool := self._pool) is not None and pool.has_served:
            pool.cause = ""
        self.connection.member = member
        if has_loaded:
            self.connection.rpc.call(MemberApi.flush).add_done_callback(
                self.connection.note_resident
            )
        if member.replica:
            self._serving_since = min(self._serving_since, time.monotonic())
        await self._changed()

    async def load_failed(self, reason: str) -> None:
        self._exit_announced = True
        if (pool := self._pool) is not None:
            if pool.has_served and reason != pool.cause:
                what = printable(f"a new replica of {pool.label} failed to load: {reason}")
                logger.error("%s", what)
            pool.fail(reason)
            pool.note_death(self._joined_at, 0)
            self._manager.registry.note_change(self.connection.member.app)

    async def restarting(self) -> None:
        self._exit_announced = True

    async def later_load_ended(
        self, load_id: str, failure: str, config: ModelConfig | None
    ) -> None:
        version = self._manager.host.note_load(load_id, failure)
        if version is not None and config is not None:
            controller = await self._manager.controller
            await controller.complete_config(version.registration.id, load_id, config)

    async def claim(self) -> ReplicaClaim:
        if (pool := self._pool) is None:
            raise RequestError("the model was unloaded")
        return await self._manager.deployments.claim(pool, self.connection)

    async def pause_before_loading(self) -> float:
        if self.connection.member.execution_record:
            await self._manager.host.deaths_looked_into()
        if (pool := self._pool) is None or not pool.pause_s:
            return 0
        model = printable(pool.label)
        logger.warning("%s keeps dying; it loads again in %g s", model, pool.pause_s)
        return pool.pause_s

    async def start_up_delay(self) -> str:
        return await self._manager.start_up_delay()

    async def wake(self, load_id: str) -> None:
        await self._manager.host.wake(load_id)

    async def replace_failing(self, load_id: str, replica: str) -> None:
        self._manager.health.replace_failing(load_id, replica)

    async def find_cycle(
        self, caller: str, callee: str, waited_s: float, for_resource: bool = False
    ) -> list[str]:
        now = time.monotonic()
        return self._manager.waits.add(caller, callee, now - waited_s, now, for_resource)

    async def index(self, ready_only: bool) -> list[IndexEntry]:
        return await (await self._manager.controller).index(ready_only)

    async def load(self, name: str, override: LoadOverride | None) -> None:
        await (await self._manager.controller).load(name, override)

    async def unload(self, name: str, dependents: bool) -> None:
        await (await self._manager.controller).unload(name, dependents)

    async def describe(self, id: ModelId, version: int) -> None:
        await (await self._manager.controller).describe(id, version, self.connection.member.id)

"""A caller's data plane, in step with the manager's routes. No request waits on the manager."""

import asyncio

from deployments import ray_compat
from deployments.discovery.control_protocol import ManagerApi, RoutingUpdate
from deployments.discovery.manager_client import ManagerClient
from deployments.discovery.replica_sets import ReplicaSets
from deployments.discovery.state_store import StateStore
from deployments.ray_transport import RayTransport
from serve_app.config.live_settings import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.messages import Servable
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.pooled_ensemble import EnsembleServable
from serve_app.routing.route_table import RouteTable
from serve_app.routing.routes import Route
from serve_app.telemetry.counts import ModelKey
from serve_app.telemetry.machine import NodeMetrics, NodeSampler
from serve_app.telemetry.recorder import Recorder


class RouteSubscriber:
    """The base of the ingress and of a replica, since both call models."""

    shares_process = False

    def __init__(self, settings: Settings, server: str, eager: bool) -> None:
        """If `eager`, it connects to every replica, and not only to those that it calls."""
        self.store = StateStore(server)
        self.recorder = Recorder(self.pending)
        self.transport = RayTransport(settings.busy_poll_us)
        self.manager = ManagerClient(self.store, self.transport, self, self.recorder)
        self.data_plane = DataPlane(settings, self.manager, self.manager, self.recorder)
        gpus = ray_compat.node_environment().get("CUDA_VISIBLE_DEVICES")  # A replica sees fewer.
        self._sampler = NodeSampler(self.manager.member.host, gpus)
        changed = self.data_plane.changed.notify
        self.replica_sets = ReplicaSets(self.transport, self.manager, eager, changed)
        self._table = RouteTable(self.data_plane, self.servable, self.run_elsewhere)
        self._has_routes = asyncio.Event()

    async def subscribe(self) -> None:
        """Ask for the routes, and wait for the first. A model that calls no other never does."""
        if not self.manager.member.subscribed:
            self.manager.update(subscribed=True)
        await self._has_routes.wait()

    async def find_cycle(
        self, caller: str, callee: str, waited_s: float, for_resource: bool = False
    ) -> list[str]:
        try:
            async with asyncio.timeout(1):
                wait = (caller, callee, waited_s, for_resource)
                return await self.manager.call(ManagerApi.find_cycle, *wait)
        except TimeoutError:
            return []

    async def apply_routes(self, update: RoutingUpdate) -> None:
        self.replica_sets.apply(update, self.settled)
        routes = self._table.routes
        self._table.apply(routes.changes_to(update.routes) if update.is_whole else update.routes)
        self._has_routes.set()

    def servable(self, load_id: str) -> Servable:
        return self.replica_sets.by_load_id[load_id]

    def run_elsewhere(self, ensemble: Route, behind: list[Route]) -> EnsembleServable | None:
        if not self.replica_sets.pool_of(behind):
            return None
        return self.replica_sets.for_ensemble(ensemble, behind)

    def pending(self) -> list[tuple[ModelKey, int]]:
        return list(self.replica_sets.pending())

    async def apply_settings(self, live: LiveSettings) -> None:
        self.data_plane.apply_settings(live)
        self.transport.poller.period_s = live.settings.busy_poll_us / 1e6

    async def flush(self) -> list[ModelKey]:
        self.manager.report()
        return []

    async def machine(self) -> NodeMetrics:
        return await asyncio.to_thread(self._sampler.sample, self.data_plane.tracer.live.settings)

    async def settled(self, load_id: str) -> None:
        await self._table.settled(load_id)

    async def released(self, load_id: str) -> None:
        await self.replica_sets.released(load_id)

    async def disconnect(self) -> None:
        self.replica_sets.close()
        await asyncio.gather(self.manager.leave(), self.data_plane.tracer.close())

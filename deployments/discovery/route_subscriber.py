"""A caller's data plane, in step with the manager's routes. No request waits on the manager."""

import asyncio
from functools import partial

from deployments.discovery.control_protocol import ManagerApi, ReplicaSetInfo, RoutingSnapshot
from deployments.discovery.manager_client import ManagerClient
from deployments.discovery.state_store import StateStore
from deployments.links.ray_transport import RayTransport
from deployments.links.replica_set import ReplicaSet
from serve_app.config.live_settings import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.tasks import spawn
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.routes import RouteTable
from serve_app.telemetry.counts import ModelKey
from serve_app.telemetry.machine import NodeMetrics, NodeSampler
from serve_app.telemetry.recorder import Recorder


class RouteSubscriber:
    """The base of the ingress and of a model's replica, since both call models."""

    shares_process = False

    def __init__(self, settings: Settings, server: str, eager: bool) -> None:
        """If `eager`, it connects to every replica, and not only to those that it calls."""
        self.store = StateStore(server)
        self.recorder = Recorder(self.pending)
        self.transport = RayTransport(settings.busy_poll_us)
        self.manager = ManagerClient(self.store, self.transport, self, self.recorder)
        self.data_plane = DataPlane(settings, self.manager, self.manager, self.recorder)
        self._sampler = NodeSampler(self.manager.member.host)
        self._keys: dict[str, ModelKey] = {}
        self._eager = eager
        self._table = RouteTable(self.data_plane)
        self._replica_sets: dict[str, ReplicaSet] = {}
        self._has_routes = asyncio.Event()

    async def subscribe(self) -> None:
        """Ask for the routes, and wait for the first. A model that calls no other never does."""
        if not self.manager.member.subscribed:
            self.manager.update(subscribed=True)
        await self._has_routes.wait()

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        try:
            async with asyncio.timeout(1):
                return await self.manager.call(ManagerApi.find_cycle, caller, callee, waited_s)
        except TimeoutError:
            return []

    async def apply_snapshot(self, snapshot: RoutingSnapshot) -> None:
        before, self._replica_sets = self._replica_sets, {}
        for id, info in snapshot.replica_sets.items():
            replica_set = before.pop(id, None) or self._new_replica_set(id, info)
            self._replica_sets[id] = replica_set
            replica_set.set_replicas(info.replicas_by_rank)
        routes = snapshot.routes.routes
        self._keys = {id: ModelKey(x.id, x.version) for x in routes for id in x.load_ids}
        self._table.apply(snapshot.routes, self._replica_sets)
        for id, replica_set in before.items():
            spawn(self._close_when_settled(id, replica_set))
        self._has_routes.set()

    def _new_replica_set(self, load_id: str, info: ReplicaSetInfo) -> ReplicaSet:
        wake = partial(self.manager.call, ManagerApi.wake, load_id)
        changed = self.data_plane.changed.notify
        return ReplicaSet(
            info.policy, self.transport, self._eager, wake, self._report_failing, changed
        )

    def _report_failing(self, replica: str) -> None:
        spawn(self.manager.call(ManagerApi.replace_failing, replica))

    def pending(self) -> list[tuple[ModelKey, int]]:
        return [(self._keys[id], each.waiting) for id, each in self._replica_sets.items()]

    async def apply_settings(self, live: LiveSettings) -> None:
        self.data_plane.apply_settings(live)
        self.transport.poller.period_s = live.settings.busy_poll_us / 1e6

    async def flush(self) -> None:
        self.manager.report()

    async def machine(self) -> NodeMetrics:
        return await asyncio.to_thread(self._sampler.sample, self.data_plane.tracer.live.settings)

    async def settled(self, load_id: str) -> None:
        await self._table.settled(load_id)

    async def _close_when_settled(self, load_id: str, replica_set: ReplicaSet) -> None:
        await self.settled(load_id)
        replica_set.close()

    async def disconnect(self) -> None:
        for replica_set in self._replica_sets.values():
            replica_set.close()
        await asyncio.gather(self.manager.leave(), self.data_plane.tracer.close())

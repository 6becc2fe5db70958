"""A caller's replica sets: one for each loaded version and each ensemble that a pool runs."""

import asyncio
import pickle
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from deployments.discovery.control_protocol import (
    ManagerApi,
    ReplicaSetInfo,
    RoutingUpdate,
    WholeEnsemble,
)
from deployments.discovery.manager_client import ManagerClient
from serve_app.config.model_config import is_cached
from serve_app.config.serve_options import ServeOptions
from serve_app.core.tasks import spawn
from serve_app.links.affinity import AffinityBalancer
from serve_app.links.balancer import Balancer
from serve_app.links.channel import Transport
from serve_app.links.connection import Replica
from serve_app.links.pool_transport import PoolChannels, StreamTransport
from serve_app.links.replica_set import ReplicaSet, RoutingPolicy
from serve_app.routing.routes import Route
from serve_app.telemetry.counts import ModelKey


class PooledReplicaSet(ReplicaSet):
    """The replicas of a pool, as one of its models or ensembles has them."""

    streams: StreamTransport
    window: int
    on_close: Callable[["PooledReplicaSet"], None]

    def set_pool_replicas(self, replicas: list[Replica | None]) -> None:
        self.set_replicas([each and each._replace(window=self.window) for each in replicas])

    async def drained(self) -> None:
        self.on_close(self)
        self.close()
        await self.streams.closed()


class ReplicaSets:
    def __init__(
        self,
        transport: Transport,
        manager: ManagerClient,
        eager: bool,
        on_change: Callable[[], None],
    ) -> None:
        """If `eager`, it connects to each model's replicas, and not only to those that it calls."""
        self.by_load_id: dict[str, ReplicaSet] = {}
        self.infos: dict[str, ReplicaSetInfo] = {}
        self.pools: dict[str, list[Replica | None]] = {}
        self._transport = transport
        self._manager = manager
        self._eager = eager
        self._on_change = on_change
        self._keys: dict[str, ModelKey] = {}
        self._awaited: set[str] = set()
        """The loaded versions for which a request has had to wait here. Few of thousands are."""
        self._channels = PoolChannels(transport)
        self._in_pool: defaultdict[str, set[PooledReplicaSet]] = defaultdict(set)
        self._closing: dict[str, asyncio.Task[None]] = {}

    def pending(self) -> Iterator[tuple[ModelKey, int]]:
        self._awaited = {id for id in self._awaited if id in self.by_load_id}
        for load_id in self._awaited:
            yield self._keys[load_id], self.by_load_id[load_id].waiting

    async def _wake(self, load_id: str) -> None:
        self._awaited.add(load_id)
        await self._manager.call(ManagerApi.wake, load_id)

    def apply(self, update: RoutingUpdate, settled: Callable[[str], Awaitable[None]]) -> None:
        """A replica set that has left the routes is closed once it has `settled`."""
        self._set_pools(update.pools)
        for routes in update.routes.routes.values():
            self._keys |= {id: ModelKey(x.id, x.version) for x in routes for id in x.load_ids}
        gone = dict.fromkeys(self.by_load_id) if update.is_whole else {}
        for load_id, info in (gone | update.replica_sets).items():
            if info is None:
                del self.infos[load_id], self._keys[load_id]
                closing = self._close(load_id, self.by_load_id.pop(load_id), settled)
                self._closing[load_id] = spawn(closing)
                continue
            self.infos[load_id] = info
            if load_id not in self.by_load_id:
                self.by_load_id[load_id] = self._for_model(load_id, info)
            if not info.pool:
                self.by_load_id[load_id].set_replicas(info.replicas_by_rank)

    def _set_pools(self, pools: dict[str, list[Replica | None]]) -> None:
        before, self.pools = self.pools, pools
        for pool, replica_sets in self._in_pool.items():
            if before.get(pool) != pools.get(pool):
                for replica_set in replica_sets:
                    replica_set.set_pool_replicas(pools.get(pool, []))
        self._channels.keep_only({x.address for each in pools.values() for x in each if x})

    def _for_model(self, load_id: str, info: ReplicaSetInfo) -> ReplicaSet:
        wake = partial(self._wake, load_id)
        if info.pool:
            # The replica names the true window as soon as a second request is out.
            window = sys.maxsize if info.policy.stateful else 1
            return self._pooled(info, load_id, str(self._keys[load_id].id), window, wake)
        balancer = Balancer(not info.policy.stateful, self._report_failing)
        return ReplicaSet(
            info.policy, self._transport, self._eager, wake, balancer, self._on_change
        )

    def _report_failing(self, replica: str) -> None:
        spawn(self._manager.call(ManagerApi.replace_failing, replica))

    def pool_of(self, behind: list[Route]) -> str:
        """The pool that can run an ensemble whole, given the routes behind it; or nothing.

        A sequence's order and a step's cached answers are kept in the caller.
        """
        if any(x.config.HasField("sequence_batching") or is_cached(x.config) for x in behind):
            return ""
        pools = {self.infos[load_id].pool for route in behind for load_id in route.load_ids}
        return pools.pop() if len(pools) == 1 else ""

    def for_ensemble(self, route: Route, behind: list[Route]) -> PooledReplicaSet:
        load_ids = [load_id for step in behind for load_id in step.load_ids]
        steps = [self.infos[load_id] for load_id in load_ids]
        policy = RoutingPolicy.of(
            route.config, ServeOptions(), all(step.policy.idempotent for step in steps)
        )._replace(scales=steps[0].policy.scales)
        info = ReplicaSetInfo(policy, [], steps[0].pool, any(step.on_demand for step in steps))
        wake = partial(self._manager.call, ManagerApi.wake, load_ids[0])
        return self._pooled(info, WholeEnsemble(route, behind), str(route.id), sys.maxsize, wake)

    def _pooled(
        self,
        info: ReplicaSetInfo,
        target: str | WholeEnsemble,
        name: str,
        window: int,
        wake: Callable[[], Awaitable[None]],
    ) -> PooledReplicaSet:
        # One model's failures are no reason to avoid or replace a replica that others share.
        balancer = AffinityBalancer(name) if info.on_demand else Balancer(False, lambda id: None)
        streams = StreamTransport(self._channels, pickle.dumps(target))
        made = PooledReplicaSet(info.policy, streams, False, wake, balancer, self._on_change)
        made.streams, made.window = streams, window
        made.on_close = self._in_pool[info.pool].discard
        made.set_pool_replicas(self.pools.get(info.pool, []))
        self._in_pool[info.pool].add(made)
        return made

    async def _close(
        self, load_id: str, replica_set: ReplicaSet, settled: Callable[[str], Awaitable[None]]
    ) -> None:
        await settled(load_id)
        if isinstance(replica_set, PooledReplicaSet):
            await replica_set.drained()
        else:
            replica_set.close()
        self._closing.pop(load_id, None)

    async def released(self, load_id: str) -> None:
        if load_id in self._closing:
            await asyncio.wait([self._closing[load_id]])

    def close(self) -> None:
        pooled = (each for replica_sets in self._in_pool.values() for each in replica_sets)
        for replica_set in {*self.by_load_id.values(), *pooled}:
            replica_set.close()
        self._channels.keep_only(())

"""A caller's replica sets: one for each loaded version and each ensemble that a pool runs."""

import asyncio
import pickle
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Protocol

from deployments.discovery.control_protocol import (
    ReplicaSetInfo,
    RoutingUpdate,
    WholeEnsemble,
)
from serve_app.config.model_config import is_cached
from serve_app.config.serve_options import ServeOptions
from serve_app.core.tasks import spawn
from serve_app.links.affinity import AffinityBalancer
from serve_app.links.balancer import Balancer
from serve_app.links.channel import Address, Transport
from serve_app.links.connection import Replica
from serve_app.links.pool_transport import PoolChannels, StreamTransport
from serve_app.links.replica_set import ReplicaSet, RoutingPolicy
from serve_app.routing.routes import Route
from serve_app.telemetry.counts import ModelKey

_MOST_EAGER_CHANNELS = 128
"""Past these, a model's first request from this caller waits some milliseconds for a channel."""


class _Manager(Protocol):
    async def wake(self, load_id: str) -> None: ...

    async def replace_failing(self, load_id: str, replica: str) -> None: ...


class ReplicaSets:
    def __init__(
        self, transport: Transport, manager: _Manager, eager: bool, on_change: Callable[[], None]
    ) -> None:
        """If `eager`, it connects at once to the replicas that a model has to itself."""
        self.by_load_id: dict[str, ReplicaSet] = {}
        self.infos: dict[str, ReplicaSetInfo] = {}
        self.pools: dict[str, list[Replica | None]] = {}
        self._manager = manager
        self._eager = eager
        self._on_change = on_change
        self._keys: dict[str, ModelKey] = {}
        self._awaited: set[str] = set()
        """The loaded versions for which a request has had to wait here. Few of thousands are."""
        self._channels = PoolChannels(transport)
        self._in_pool: dict[str, set[ReplicaSet]] = {}
        self._closing: dict[str, asyncio.Task[None]] = {}

    def pending(self) -> Iterator[tuple[ModelKey, int]]:
        self._awaited = {id for id in self._awaited if id in self.by_load_id}
        for load_id in self._awaited:
            yield self._keys[load_id], self.by_load_id[load_id].waiting

    async def _wake(self, load_id: str) -> None:
        self._awaited.add(load_id)
        await self._manager.wake(load_id)

    def apply(self, update: RoutingUpdate, settled: Callable[[str], Awaitable[None]]) -> None:
        """A replica set that has left the routes is closed once it has `settled`."""
        self._set_pools(({id: [] for id in self.pools} if update.is_whole else {}) | update.pools)
        for routes in update.routes.routes.values():
            self._keys |= {id: ModelKey(x.id, x.version) for x in routes for id in x.load_ids}
        gone = dict.fromkeys(self.by_load_id) if update.is_whole else {}
        for load_id, info in (gone | update.replica_sets).items():
            if info is None:
                del self.infos[load_id], self._keys[load_id]
                closing = self._close(load_id, self.by_load_id.pop(load_id), settled)
                self._closing[load_id] = spawn(closing)
            elif load_id not in self.by_load_id:
                self.infos[load_id] = info
                self.by_load_id[load_id] = self._for_model(load_id, info)

    def _set_pools(self, changed: dict[str, list[Replica | None]]) -> None:
        for pool, replicas in changed.items():
            before = self.pools.pop(pool, [])
            if replicas:
                self.pools[pool] = replicas
            if replicas != before:
                for replica_set in self._in_pool.get(pool, ()):
                    replica_set.set_replicas(replicas)
                self._channels.retire(_addresses(before) - _addresses(replicas))

    def _for_model(self, load_id: str, info: ReplicaSetInfo) -> ReplicaSet:
        def report_failing(replica: str) -> None:
            spawn(self._manager.replace_failing(load_id, replica))

        # The replica names the true window as soon as a second request is out.
        window = sys.maxsize if info.policy.stateful else 1
        balancer = _balancer(info, str(self._keys[load_id].id), report_failing)
        return self._replica_set(info, load_id, window, partial(self._wake, load_id), balancer)

    def pool_of(self, behind: list[Route]) -> str:
        """The pool that can run an ensemble whole, given the routes behind it; or nothing.

        A sequence's order and a step's cached answers are kept in the caller.
        """
        if any(x.config.HasField("sequence_batching") or is_cached(x.config) for x in behind):
            return ""
        infos = [self.infos[load_id] for route in behind for load_id in route.load_ids]
        pools = {info.pool if info.is_shared else "" for info in infos}
        return pools.pop() if len(pools) == 1 else ""

    def for_ensemble(self, route: Route, behind: list[Route]) -> ReplicaSet:
        load_ids = [load_id for step in behind for load_id in step.load_ids]
        steps = [self.infos[load_id] for load_id in load_ids]
        policy = RoutingPolicy.of(
            route.config, ServeOptions(), all(step.policy.idempotent for step in steps)
        )._replace(scales=steps[0].policy.scales)
        info = ReplicaSetInfo(policy, steps[0].pool, True, any(step.on_demand for step in steps))

        def report_failing(replica: str) -> None:
            for load_id in load_ids:
                spawn(self._manager.replace_failing(load_id, replica))

        balancer = _balancer(info, str(route.id), report_failing)
        wake = partial(self._manager.wake, load_ids[0])
        return self._replica_set(info, WholeEnsemble(route, behind), sys.maxsize, wake, balancer)

    def _replica_set(
        self,
        info: ReplicaSetInfo,
        target: str | WholeEnsemble,
        window: int,
        wake: Callable[[], Awaitable[None]],
        balancer: Balancer,
    ) -> ReplicaSet:
        streams = StreamTransport(self._channels, pickle.dumps(target))
        eager = self._eager and not info.is_shared and len(self._channels) < _MOST_EAGER_CHANNELS
        made = ReplicaSet(info.policy, streams, window, eager, wake, balancer, self._on_change)
        made.on_close = partial(self._forget, info.pool, made)
        made.set_replicas(self.pools.get(info.pool, []))
        self._in_pool.setdefault(info.pool, set()).add(made)
        return made

    def _forget(self, pool: str, replica_set: ReplicaSet) -> None:
        self._in_pool[pool].remove(replica_set)
        if not self._in_pool[pool]:
            del self._in_pool[pool]

    async def _close(
        self, load_id: str, replica_set: ReplicaSet, settled: Callable[[str], Awaitable[None]]
    ) -> None:
        await settled(load_id)
        await replica_set.drained()
        self._closing.pop(load_id, None)

    async def released(self, load_id: str) -> None:
        if load_id in self._closing:
            await asyncio.wait([self._closing[load_id]])

    def close(self) -> None:
        for replica_set in [each for in_pool in self._in_pool.values() for each in in_pool]:
            replica_set.close()
        for replicas in self.pools.values():
            self._channels.retire(_addresses(replicas))


def _addresses(replicas: list[Replica | None]) -> set[Address]:
    return {each.address for each in replicas if each is not None}


def _balancer(info: ReplicaSetInfo, name: str, report_failing: Callable[[str], None]) -> Balancer:
    watches = not info.policy.stateful  # A sequence's requests cannot move.
    if info.on_demand:
        return AffinityBalancer(name, watches, report_failing)
    return Balancer(watches, report_failing)

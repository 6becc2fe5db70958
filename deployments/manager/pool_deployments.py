"""Runs pools as Serve applications: it places, starts, resizes, wakes and deletes them."""

import asyncio
import contextlib
import dataclasses
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial

from deployments.discovery.assignment import Assignment
from deployments.discovery.control_protocol import Member, ReplicaApi, ReplicaClaim
from deployments.manager import applications, gpu_claims
from deployments.manager.cluster_resources import cluster_resources, pending_reason
from deployments.manager.members import MemberConnection, MemberRegistry, call_each
from deployments.manager.pool import Pool
from serve_app.config.model_config import ConfigError
from serve_app.config.serve_options import INGRESS_POOL
from serve_app.config.settings import Settings
from serve_app.control.loader import Log
from serve_app.control.placement import (
    ClusterResources,
    DeploymentSpec,
    place,
    place_ingress,
    place_pool,
    wants_whole_gpus,
)
from serve_app.core.errors import Code, LoadError, RequestError, describe
from serve_app.core.log import printable
from serve_app.core.tasks import Notifier, spawn
from serve_app.repository.source import ModelSource

_DIAGNOSE_PERIOD_S = 1
_WHOLE_GPUS_WAIT_S = 30
_SLOW_TO_PLACE_S = 10
_REPLACEMENT_S = 60
_UNPLACED_DELETION_S = 3

Waiting = Callable[[str], None]
"""Hears what a start is waiting for, or "" once that is nothing."""


@dataclasses.dataclass(eq=False)
class PoolDeployments:
    _settings: Settings
    _server: str
    _registry: MemberRegistry
    _pools: dict[str, Pool]
    _log: Log
    serve: applications.ServeClient

    def __post_init__(self) -> None:
        self._placing_whole_gpus: set[str] = set()
        self._placed = Notifier()

    def members(self, pool: Pool) -> list[Member]:
        return [each.member for each in self._registry.of(pool.apps)]

    def why_down(self, id: str) -> str:
        pool = self._pools.get(id)
        if pool is None or not (pool.cause or pool.pause_s):
            return ""
        if pool.takes_requests(self.members(pool)):
            return ""
        if pool.cause:
            return f"a new replica failed to load: {pool.cause}"
        return "its replicas keep dying soon after they start; see the server's log"

    # Starting.

    async def start_for_model(
        self,
        id: str,
        source: ModelSource,
        version: int,
        placed: Callable[[], None],
        waiting: Waiting,
    ) -> None:
        """Deploy a model's own pool. It calls `placed` once the source's config says where."""
        with self._starting(id, wants_whole_gpus(source)):
            apps = self._place(id, source, version, await self._cluster_resources(id))
            is_stateful = source.config.HasField("sequence_batching")
            placed()
            pool = Pool(source.id.name, apps, source.options, is_stateful=is_stateful)
            await self._deploy(id, pool, source, waiting)

    async def start_shared(self, name: str, digest: str, waiting: Waiting) -> str:
        """Deploy a pool with no models, and give its id."""
        id, options = uuid.uuid4().hex[:8], self._settings.for_pool(name)
        with self._starting(id, (options.ray_actor_options.num_gpus or 0) >= 1):
            spec = place_pool(options, await self._cluster_resources(id))
            app = applications.name(self._server, f"pool-{name}", 0, id)
            await self._deploy(id, Pool(name, {app: spec}, options, digest), None, waiting)
        return id

    async def add_ingress(self) -> None:
        """Have the ingresses count as the replicas of a pool, whose id is its name."""
        cluster = await asyncio.to_thread(cluster_resources, self._settings)
        apps = {self._server: place_ingress(self._settings, cluster.only_node)}
        options = self._settings.for_pool(INGRESS_POOL)
        self._pools[INGRESS_POOL] = Pool(INGRESS_POOL, apps, options, INGRESS_POOL, has_served=True)

    async def await_ingress(self, waiting: Waiting) -> None:
        has_joined = partial(self.members, self._pools[INGRESS_POOL])
        if not await self._registry.changed.wait_until(has_joined, _SLOW_TO_PLACE_S):
            waiting("an ingress")
            await self._registry.changed.wait_until(has_joined)
            waiting("")

    async def _deploy(
        self, id: str, pool: Pool, source: ModelSource | None, waiting: Waiting
    ) -> None:
        self._pools[id] = pool
        for app, spec in pool.apps.items():
            assignment = Assignment(pool.name, pool.options, spec, self._settings, self._server)
            try:
                await self.serve.start(app, assignment, source)
            except Exception as error:
                raise LoadError(f"Ray Serve refused the model: {describe(error)}") from None
        await self._await_replicas(id, pool, waiting)

    async def rescale(self, id: str, source: ModelSource, version: int, waiting: Waiting) -> bool:
        pool = self._pools[id]
        cluster = await asyncio.to_thread(cluster_resources, self._settings)
        others = (each for each in self._pools.values() if each is not pool)
        gpu_claims.note_gpus_in_use(cluster, others, self._all_members())
        before, wanted = pool.apps, self._place(id, source, version, cluster)
        if _shares(before) != _shares(wanted):  # The cluster has changed since the load.
            return False
        pool.failures = 0
        try:
            await self._resize(pool, wanted)
            await self._await_replicas(id, pool, waiting)
            # Or the next change would count a replica that is about to stop.
            count = sum(len(spec.replica_specs) for spec in wanted.values())
            while sum(member.replica is not None for member in self.members(pool)) > count:
                await self._registry.next_change(pool.apps, _DIAGNOSE_PERIOD_S / 2)
        except BaseException:
            await asyncio.shield(self._resize(pool, before))
            raise
        pool.options = source.options
        return True

    async def _resize(self, pool: Pool, apps: dict[str, DeploymentSpec]) -> None:
        pool.apps = apps
        for app, spec in apps.items():
            await self.serve.set_replicas(app, len(spec.replica_specs))

    @contextlib.contextmanager
    def _starting(self, id: str, wants_whole_gpus: bool) -> Iterator[None]:
        """A start that fails, or is cancelled, leaves nothing running."""
        if wants_whole_gpus:
            self._placing_whole_gpus.add(id)
        try:
            yield
        except BaseException:
            if id in self._pools:
                self._pools[id].stopping = True
                spawn(self.stop(id))
            raise
        finally:
            self._note_placed(id)

    def _note_placed(self, id: str) -> None:
        self._placing_whole_gpus.discard(id)
        self._placed.notify()

    async def _cluster_resources(self, id: str) -> ClusterResources:
        cluster = await asyncio.to_thread(cluster_resources, self._settings)
        # Which GPUs are left to share is known once Ray has handed out the whole ones.
        if cluster.gpu_names and id not in self._placing_whole_gpus:
            await self._placed.wait_until(lambda: not self._placing_whole_gpus, _WHOLE_GPUS_WAIT_S)
        self._note_gpus_in_use(cluster)
        return cluster

    def _note_gpus_in_use(self, cluster: ClusterResources) -> None:
        gpu_claims.note_gpus_in_use(cluster, self._pools.values(), self._all_members())

    def _all_members(self) -> list[Member]:
        return [each.member for each in self._registry.connections]

    async def claim(self, pool: Pool, connection: MemberConnection) -> ReplicaClaim:
        cluster, app = ClusterResources([], []), connection.member.app
        if connection.member.gpus:
            cluster = await asyncio.to_thread(cluster_resources, self._settings)
            self._note_gpus_in_use(cluster)
        siblings = [each.member for each in self._registry.of([app]) if each is not connection]
        claim = gpu_claims.claim(connection.member, pool.apps[app], siblings, cluster)
        connection.member = dataclasses.replace(connection.member, claim=claim)
        return claim

    def _place(
        self, id: str, source: ModelSource, version: int, cluster: ClusterResources
    ) -> dict[str, DeploymentSpec]:
        try:
            specs = place(source, cluster, self._settings)
        except ConfigError as error:
            raise source.file.locate(error) from None
        finally:
            for warning in source.warnings:
                self._log(logging.WARNING, printable(f"{source.id}: {warning}"))
        name = partial(applications.name, self._server, source.id.name, version)
        return {name(f"{id}{index or ''}"): spec for index, spec in enumerate(specs)}

    async def _await_replicas(self, id: str, pool: Pool, waiting: Waiting) -> None:
        began = diagnosed = time.monotonic()
        while not pool.is_complete(members := self.members(pool)):
            wanted = sum(max(1, spec.min_replicas) for spec in pool.apps.values())
            if placed := len(members) >= wanted:
                waiting("")
            if sum(member.claim is not None for member in members) >= wanted:
                self._note_placed(id)
            if not pool.failures and time.monotonic() - diagnosed > _DIAGNOSE_PERIOD_S:
                diagnosed = time.monotonic()
                if cause := await self.serve.failure_of(pool.apps):
                    raise LoadError(pool.cause or cause)
                if not placed:
                    slow = diagnosed - began > _SLOW_TO_PLACE_S
                    waiting(await self._pending_reason(pool, slow))
            if pool.failures:
                raise LoadError(pool.cause)
            await self._registry.next_change(pool.apps, _DIAGNOSE_PERIOD_S / 2)
        pool.has_served = True

    async def _pending_reason(self, pool: Pool, slow: bool) -> str:
        most_gpus = max(spec.num_gpus for spec in pool.apps.values())
        return await asyncio.to_thread(pending_reason, pool.options, most_gpus, slow)

    async def wake(self, id: str) -> None:
        """Wait until a pool has a replica again, after scaling to zero or a death."""
        pool = self._pools.get(id)
        if pool is None or pool.stopping:
            raise RequestError("the model was unloaded", Code.UNAVAILABLE)
        scales = pool.options.autoscaling_config is not None
        failures, began = pool.failures, time.monotonic()
        while not pool.takes_requests(members := self.members(pool)):
            limit_s: float = self._settings.model_load_timeout_secs
            if not scales and all(member.has_loaded for member in members):  # None is loading.
                limit_s = min(limit_s, _REPLACEMENT_S)
            if pool.stopping:
                cause = "it was unloaded"
            elif pool.failures > failures or (pool.cause and not scales):
                cause = "its replica failed to load; see the server's log"
            elif pool.is_ingress and await self.serve.failure_of(pool.apps):
                cause = "Serve gave up on it, since it died three times before it had started"
            elif time.monotonic() - began > limit_s:
                reason = await self._pending_reason(pool, slow=True)
                cause = f"it waited too long for {reason or 'a replica'}"
            else:
                if scales:
                    self.serve.wake(pool.apps)
                await self._registry.next_change(pool.apps, _DIAGNOSE_PERIOD_S)
                continue
            what = "did not wake" if scales else "has no running replica"
            who = pool.label if pool.is_shared else f"model {pool.name!r}"
            raise RequestError(f"{who} {what}: {cause}", Code.UNAVAILABLE)

    # Stopping.

    async def stop(self, id: str) -> None:
        """Delete a pool that has no models left, and so no requests."""
        pool = self._pools[id]
        pool.stopping = True
        await self.delete(list(pool.apps))
        self._pools.pop(id, None)

    async def delete(self, apps: list[str]) -> None:
        for app in apps:
            await self.serve.delete(app)
        # Serve keeps a replica that was never placed until its time to drain is over.
        deadline = time.monotonic() + _UNPLACED_DELETION_S
        while True:
            if connections := self._registry.of(apps):
                deadline = time.monotonic() + _UNPLACED_DELETION_S
                await call_each(connections, ReplicaApi.abandon_load, timeout_s=0)
            elif time.monotonic() > deadline or not (await self.serve.statuses()).keys() & apps:
                return
            await self._registry.next_change(apps, 0.2)

    async def own_applications(self) -> dict[str, int]:
        """This server's pools' applications, each with its number of running replicas."""
        return {
            app: applications.running_replicas(status)
            for app, status in (await self.serve.statuses()).items()
            if app.startswith(applications.name_prefix(self._server))
            and status.status != "DELETING"
        }


def _shares(apps: dict[str, DeploymentSpec]) -> dict[str, float]:
    return {app: spec.num_gpus for app, spec in apps.items()}

"""Runs each loaded version, and each pool, as Serve applications of its own."""

import asyncio
import contextlib
import copy
import dataclasses
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from deployments.discovery.assignment import Assignment, PoolAssignment
from deployments.discovery.control_protocol import Member, MemberApi, ReplicaApi, ReplicaClaim
from deployments.discovery.state_store import StateStore
from deployments.manager import applications, gpu_claims
from deployments.manager.cluster_resources import cluster_resources, pending_reason
from deployments.manager.loaded_version import LoadedVersion
from deployments.manager.members import MemberConnection, MemberRegistry, call_each
from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.config.serve_options import ServeOptions
from serve_app.config.settings import Settings
from serve_app.control.loader import Log
from serve_app.control.placement import (
    ClusterResources,
    DeploymentSpec,
    place,
    place_pool,
    wants_whole_gpus,
)
from serve_app.core.errors import Code, LoadError, RequestError, describe
from serve_app.core.log import printable
from serve_app.core.tasks import Notifier, spawn
from serve_app.links.replica_set import RoutingPolicy
from serve_app.repository.source import ModelSource

_DIAGNOSE_PERIOD_S = 1
_WHOLE_GPUS_WAIT_S = 30
_SLOW_TO_PLACE_S = 10
_REPLACEMENT_S = 60
_STRAGGLERS_S = 0.5
_UNPLACED_DELETION_S = 3


@dataclasses.dataclass(eq=False)
class ClusterHost:
    _settings: Settings
    _store: StateStore
    _registry: MemberRegistry
    _loaded_versions: dict[str, LoadedVersion]
    _publish: Callable[[], Awaitable[None]]
    _log: Log
    serve: applications.ServeClient

    def __post_init__(self) -> None:
        self._placing_whole_gpus: set[str] = set()
        self._placed = Notifier()

    def members(self, loaded: LoadedVersion) -> list[Member]:
        return [each.member for each in self._registry.of(loaded.apps)]

    def why_down(self, load_id: str) -> str:
        loaded = self._loaded_versions.get(load_id)
        if loaded is None or not (loaded.cause or loaded.pause_s):
            return ""
        if loaded.takes_requests(self.members(loaded)):
            return ""
        if loaded.cause:
            return f"a new replica failed to load: {loaded.cause}"
        return "its replicas keep dying soon after they start; see the server's log"

    async def publish(self) -> None:
        await self._publish()

    # Starting.

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> tuple[str, ModelConfig]:
        id = uuid.uuid4().hex[:8]
        source = dataclasses.replace(source, config=copy.deepcopy(source.config), warnings=[])
        with self._starting(id, wants_whole_gpus(source)):
            cluster = await self._cluster_resources(id)
            loaded = self._loaded_versions[id] = self._place(id, source, version, cluster)
            await asyncio.to_thread(self._store.keep_files, id, source)
            for app, spec in loaded.apps.items():
                await self._deploy(
                    app, Assignment(source, version, spec, self._settings, self._store.server)
                )
            await self._await_replicas(id, loaded, waiting)
        return id, next(each.config for each in self.members(loaded) if each.config is not None)

    async def rescale(
        self, id: str, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> bool:
        loaded = self._loaded_versions[id]
        source = dataclasses.replace(source, config=copy.deepcopy(source.config), warnings=[])
        cluster = await asyncio.to_thread(cluster_resources, self._settings)
        others = (each for each in self._loaded_versions.values() if each is not loaded)
        gpu_claims.note_gpus_in_use(cluster, others, self._all_members())
        before, wanted = loaded.apps, self._place(id, source, version, cluster).apps
        if _shares(before) != _shares(wanted):  # The cluster has changed since the load.
            return False
        loaded.failures = 0
        try:
            await self._resize(loaded, wanted)
            await self._await_replicas(id, loaded, waiting)
            # Or the next change would count a replica that is about to stop.
            count = sum(len(spec.replica_specs) for spec in wanted.values())
            while sum(member.replica is not None for member in self.members(loaded)) > count:
                await self._registry.next_change(_DIAGNOSE_PERIOD_S / 2)
        except BaseException:
            await asyncio.shield(self._resize(loaded, before))
            raise
        loaded.options = source.options
        return True

    async def _resize(self, loaded: LoadedVersion, apps: dict[str, DeploymentSpec]) -> None:
        loaded.apps = apps
        for app, spec in apps.items():
            await self.serve.set_replicas(app, len(spec.replica_specs))

    async def start_pool(self, name: str, digest: str, waiting: Callable[[str], None]) -> str:
        """Deploy a pool with no models, and give its id."""
        id, options, server = (
            uuid.uuid4().hex[:8],
            self._settings.for_pool(name),
            self._store.server,
        )
        with self._starting(id, (options.ray_actor_options.num_gpus or 0) >= 1):
            spec = place_pool(options, await self._cluster_resources(id))
            app, as_a_model = (
                applications.name(server, f"pool-{name}", 0, id),
                ServeOptions().over(options),
            )
            policy = RoutingPolicy.of(ModelConfig(name=name), as_a_model, idempotent=False)
            pool = LoadedVersion(f"pool {name}", {app: spec}, as_a_model, policy, digest)
            self._loaded_versions[id] = pool
            await self._deploy(app, PoolAssignment(name, options, spec, self._settings, server))
            await self._await_replicas(id, pool, waiting)
        return id

    @contextlib.contextmanager
    def _starting(self, id: str, wants_whole_gpus: bool) -> Iterator[None]:
        """A start that fails, or is cancelled, leaves nothing running."""
        if wants_whole_gpus:
            self._placing_whole_gpus.add(id)
        try:
            yield
        except BaseException:
            if id in self._loaded_versions:
                self._loaded_versions[id].stopping = True
                spawn(self.stop(id))
            raise
        finally:
            self._note_placed(id)

    async def _deploy(self, app: str, assignment: Assignment | PoolAssignment) -> None:
        try:
            await self.serve.start(app, assignment)
        except Exception as error:
            raise LoadError(f"Ray Serve refused the model: {describe(error)}") from None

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
        gpu_claims.note_gpus_in_use(cluster, self._loaded_versions.values(), self._all_members())

    def _all_members(self) -> list[Member]:
        return [each.member for each in self._registry.connections]

    async def claim(self, loaded: LoadedVersion, connection: MemberConnection) -> ReplicaClaim:
        cluster, app = ClusterResources([], []), connection.member.app
        if connection.member.gpus:
            cluster = await asyncio.to_thread(cluster_resources, self._settings)
            self._note_gpus_in_use(cluster)
        siblings = [each.member for each in self._registry.of([app]) if each is not connection]
        claim = gpu_claims.claim(connection.member, loaded.apps[app], siblings, cluster)
        connection.member = dataclasses.replace(connection.member, claim=claim)
        return claim

    def _place(
        self, id: str, source: ModelSource, version: int, cluster: ClusterResources
    ) -> LoadedVersion:
        try:
            specs = place(source, cluster, self._settings)
        except ConfigError as error:
            raise source.file.locate(error) from None
        finally:
            for warning in source.warnings:
                self._log(logging.WARNING, printable(f"{source.id}: {warning}"))
        name = source.id.name
        apps = {
            applications.name(self._store.server, name, version, f"{id}{index or ''}"): spec
            for index, spec in enumerate(specs)
        }
        policy = RoutingPolicy.of(source.config, source.options, source.is_idempotent)
        return LoadedVersion(name, apps, source.options, policy)

    async def _await_replicas(
        self, id: str, loaded: LoadedVersion, waiting: Callable[[str], None]
    ) -> None:
        began = diagnosed = time.monotonic()
        while not loaded.is_complete(members := self.members(loaded)):
            wanted = sum(max(1, spec.min_replicas) for spec in loaded.apps.values())
            if placed := len(members) >= wanted:
                waiting("")
            if sum(member.claim is not None for member in members) >= wanted:
                self._note_placed(id)
            if not loaded.failures and time.monotonic() - diagnosed > _DIAGNOSE_PERIOD_S:
                diagnosed = time.monotonic()
                if cause := await self.serve.failure_of(loaded.apps):
                    raise LoadError(loaded.cause or cause)
                if not placed:
                    slow = diagnosed - began > _SLOW_TO_PLACE_S
                    waiting(await self._pending_reason(loaded, slow))
            if loaded.failures:
                raise LoadError(loaded.cause)
            await self._registry.next_change(_DIAGNOSE_PERIOD_S / 2)
        loaded.has_served = True

    async def _pending_reason(self, loaded: LoadedVersion, slow: bool) -> str:
        most_gpus = max(spec.num_gpus for spec in loaded.apps.values())
        return await asyncio.to_thread(pending_reason, loaded.options, most_gpus, slow)

    async def wake(self, id: str) -> None:
        """Wait until a loaded version has a replica again, after scaling to zero or a death."""
        loaded = self._loaded_versions.get(id)
        if loaded is None or loaded.stopping:
            raise RequestError("the model was unloaded", Code.UNAVAILABLE)
        scales, failures, began = loaded.policy.scales, loaded.failures, time.monotonic()
        while not loaded.takes_requests(members := self.members(loaded)):
            limit_s: float = self._settings.model_load_timeout_secs
            if not scales and all(member.has_loaded for member in members):  # None is loading.
                limit_s = min(limit_s, _REPLACEMENT_S)
            if loaded.stopping:
                cause = "it was unloaded"
            elif loaded.failures > failures or (loaded.cause and not scales):
                cause = "its replica failed to load; see the server's log"
            elif time.monotonic() - began > limit_s:
                reason = await self._pending_reason(loaded, slow=True)
                cause = f"it waited too long for {reason or 'a replica'}"
            else:
                if scales:
                    self.serve.wake(loaded.apps)
                await self._registry.next_change(_DIAGNOSE_PERIOD_S)
                continue
            what = "did not wake" if scales else "has no running replica"
            who = loaded.model if loaded.pool else f"model {loaded.model!r}"
            raise RequestError(f"{who} {what}: {cause}", Code.UNAVAILABLE)

    # Stopping.

    async def sequences_ended(self, id: str) -> None:
        await self.await_sequences(id, self._loaded_versions[id], ReplicaApi.sequences_ended)

    async def await_sequences(
        self, id: str, deployed: LoadedVersion, method: Callable[..., Any], *args: Any
    ) -> None:
        await call_each(self._registry.subscribers, MemberApi.settled, id)
        for _ in range(2):  # A request that starts a sequence may have been on its way.
            await asyncio.sleep(_STRAGGLERS_S)
            await call_each(self._registry.of(deployed.apps), method, *args)

    async def stop(self, id: str) -> None:
        """Let the requests finish, and only then tell Serve, which would not wait for them."""
        stopped = self._loaded_versions[id]
        if not stopped.stopping:
            await call_each(self._registry.subscribers, MemberApi.settled, id)
            stopped.stopping = True
        await call_each(self._registry.of(stopped.apps), ReplicaApi.callers_gone)
        await self.delete(list(stopped.apps))
        await asyncio.to_thread(self._store.drop_files, id)
        self._loaded_versions.pop(id, None)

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
            await self._registry.next_change(0.2)

    async def own_applications(self) -> dict[str, int]:
        """This server's model applications, each with its number of running replicas."""
        return {
            app: applications.running_replicas(status)
            for app, status in (await self.serve.statuses()).items()
            if app.startswith(applications.name_prefix(self._store.server))
            and status.status != "DELETING"
        }


def _shares(apps: dict[str, DeploymentSpec]) -> dict[str, float]:
    return {app: spec.num_gpus for app, spec in apps.items()}

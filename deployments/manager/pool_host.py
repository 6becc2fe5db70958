"""Model control's `Host` on Ray. It puts a model in its pool, or leaves it to `ClusterHost`."""

import asyncio
import contextlib
import copy
import dataclasses
import time
import uuid
from collections import defaultdict
from collections.abc import Callable

import ray

from deployments.discovery.control_protocol import Member, MemberApi, PoolReplicaApi
from deployments.discovery.execution_record import Running, read_record
from deployments.discovery.state_store import StateStore
from deployments.manager.cluster_host import ClusterHost
from deployments.manager.crash_blame import CrashBlame
from deployments.manager.members import MemberConnection, MemberRegistry, call_each, on_node_of
from deployments.manager.pool_deployments import PoolDeployments
from deployments.manager.state import ManagerState, PooledVersion
from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.control.devices import first_device
from serve_app.control.loader import Log
from serve_app.control.pools.registration import Registration, config_without_loading
from serve_app.core.errors import LoadError, RequestError
from serve_app.core.log import logger, printable
from serve_app.core.tasks import spawn
from serve_app.links.replica_set import RoutingPolicy
from serve_app.links.rpc import RpcClosedError
from serve_app.repository.source import ModelSource

_MOST_DEATHS_IN_A_LOAD = 10
_READ_RECORD_S = 10


class PoolHost:
    def __init__(
        self,
        settings: Settings,
        state: ManagerState,
        store: StateStore,
        registry: MemberRegistry,
        cluster: ClusterHost,
        log: Log,
    ) -> None:
        self.pools = PoolDeployments(settings, state, cluster, log)
        self.publish = cluster.publish
        self._settings = settings
        self._state = state
        self._versions = state.pooled
        self._store = store
        self._registry = registry
        self._cluster = cluster
        self._blame: defaultdict[str, CrashBlame] = defaultdict(CrashBlame)
        self._inquiries: set[asyncio.Task[None]] = set()

    def _replicas(self, pool: str) -> list[MemberConnection]:
        deployed = self._state.loaded_versions.get(pool)
        return self._registry.of(deployed.apps) if deployed else []

    def why_down(self, load_id: str) -> str:
        if (version := self._versions.get(load_id)) is None:
            return self._cluster.why_down(load_id)
        failure = version.failure and f"it failed to load: {version.failure}"
        return version.set_aside or failure or self._cluster.why_down(version.pool)

    async def wake(self, load_id: str) -> None:
        version = self._versions.get(load_id)
        await self._cluster.wake(version.pool if version else load_id)

    # Starting.

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> tuple[str, ModelConfig]:
        if not source.pool:
            return await self._cluster.start(source, version, waiting)
        id, options = uuid.uuid4().hex[:16], self._settings.for_pool(source.pool)
        source = dataclasses.replace(source, config=copy.deepcopy(source.config), warnings=[])
        device = first_device(source, bool(options.ray_actor_options.num_gpus), self._settings)
        policy = RoutingPolicy.of(source.config, source.options, source.is_idempotent)
        policy = policy._replace(scales=options.autoscaling_config is not None)
        try:
            await asyncio.to_thread(self._store.keep_files, id, source)
            config = config_without_loading(source)
            registration = Registration.of(id, source, version, device)
            pool = await self.pools.running(source.pool, waiting)
            pooled = self._versions[id] = PooledVersion(pool, registration, policy)
            self.pools.load_ids[pool].add(id)
            config = await self._add_to_replicas(pooled, config is None) or config
        except BaseException:
            spawn(self._remove(id))
            raise
        pooled.has_served = True
        self._state.changed_pooled.add(id)
        return id, config

    async def rescale(
        self, load_id: str, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> bool:
        """A model in a pool has the pool's replicas."""
        return bool(source.pool) or await self._cluster.rescale(load_id, source, version, waiting)

    async def _add_to_replicas(
        self, pooled: PooledVersion, needs_config: bool
    ) -> ModelConfig | None:
        """A replica that joins from now on gets the model with all the others."""
        for _ in range(_MOST_DEATHS_IN_A_LOAD):
            try:
                if needs_config and not self._replicas(pooled.pool):
                    await self._cluster.wake(pooled.pool)
                answers = [
                    each.rpc.call(PoolReplicaApi.add_model, pooled.registration, needs_config)
                    for each in self._replicas(pooled.pool)
                ]
                configs = await asyncio.gather(*answers)
            except RequestError as error:
                raise LoadError(str(error)) from None
            except RpcClosedError:
                await self.deaths_looked_into()
                if pooled.set_aside:
                    raise LoadError(pooled.set_aside) from None
            else:
                if configs or not needs_config:
                    return next((config for config in configs if config is not None), None)
        raise LoadError("the replicas of its pool kept dying while it loaded")

    def replica_joined(self, pool: str, replica: MemberConnection) -> None:
        versions = [self._versions[load_id] for load_id in self.pools.load_ids[pool]]
        replica.rpc.call(
            PoolReplicaApi.set_models,
            [each.registration for each in versions],
            {each.registration.load_id: each.set_aside for each in versions if each.set_aside},
            any(each.member.replica for each in self._replicas(pool)),
        )

    def note_load(self, load_id: str, failure: str) -> PooledVersion | None:
        """Note how a load after the first has ended. Gives the version, if it is in service."""
        version = self._versions.get(load_id)
        if version is None or not version.has_served:
            return None
        if failure and failure != version.failure:
            logger.error("%s", printable(f"{version.registration.id} failed to load: {failure}"))
        version.failure = failure
        self._state.changed_pooled.add(load_id)
        return version

    # Deaths.

    def replica_died(self, pool: str, member: Member) -> None:
        inquiry = spawn(self._look_into_death(pool, member))
        self._inquiries.add(inquiry)
        inquiry.add_done_callback(self._inquiries.discard)

    async def deaths_looked_into(self) -> None:
        if self._inquiries:
            await asyncio.wait(self._inquiries)

    async def _look_into_death(self, pool: str, member: Member) -> None:
        running = [each for each in await _record_of(member) if each.load_id in self._versions]
        suspects = {each.load_id for each in running}
        if len(suspects) == 1 and not self._versions[running[0].load_id].has_served:
            cause = (
                "its pool's process died while it loaded: it crashed, exited or ran out of memory"
            )
            self._set_aside(running[0].load_id, cause)
        elif culprit := self._blame[pool].culprit(running, time.monotonic()):
            load_id, deaths = culprit
            cause = f"it was set aside, since its pool's process died {deaths} times while it ran"
            self._set_aside(load_id, f"{cause}; mend it or give it `pool: none`, and load it again")
            spawn(self.publish())

    def _set_aside(self, load_id: str, cause: str) -> None:
        version = self._versions[load_id]
        version.set_aside = cause
        self._state.changed_pooled.add(load_id)
        if version.has_served:
            logger.error("%s", printable(f"{version.registration.id}: {cause}"))
        if deployed := self._state.loaded_versions.get(version.pool):
            deployed.early_deaths = 0  # The others need not wait for it.
        for replica in self._replicas(version.pool):
            replica.rpc.call(PoolReplicaApi.set_model_aside, load_id, cause)

    # Stopping.

    async def sequences_ended(self, load_id: str) -> None:
        if (version := self._versions.get(load_id)) is None:
            await self._cluster.sequences_ended(load_id)
            return
        pool, method = (
            self._state.loaded_versions[version.pool],
            PoolReplicaApi.model_sequences_ended,
        )
        await self._cluster.await_sequences(load_id, pool, method, load_id)

    async def stop(self, load_id: str) -> None:
        if load_id not in self._versions:
            await self._cluster.stop(load_id)
            return
        await call_each(self._registry.subscribers, MemberApi.released, load_id)
        await self._remove(load_id)

    async def _remove(self, load_id: str) -> None:
        if (version := self._versions.pop(load_id, None)) is not None:
            self._state.changed_pooled.add(load_id)
            self.pools.load_ids[version.pool].discard(load_id)
            await call_each(self._replicas(version.pool), PoolReplicaApi.remove_model, load_id)
            self.pools.delete_if_unused(version.pool)
        await asyncio.to_thread(self._store.drop_files, load_id)


async def _record_of(member: Member) -> list[Running]:
    """What a dead replica was running. Nothing is known if its node has gone too."""
    if member.node == ray.get_runtime_context().get_node_id():
        return read_record(member.execution_record)
    reading = on_node_of(member, read_record, member.execution_record)
    with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
        running: list[Running] = await asyncio.wait_for(reading, _READ_RECORD_S)
        return running
    ray.cancel(reading)
    return []

"""Model control's `Host` on Ray. It puts each loaded version in a shared pool, or in its own."""

import asyncio
import contextlib
import copy
import dataclasses
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import ray

from deployments.discovery.control_protocol import GivenModel, Member, MemberApi, ReplicaApi
from deployments.discovery.execution_record import Running, read_record
from deployments.discovery.state_store import StateStore
from deployments.manager.crash_blame import CrashBlame
from deployments.manager.members import MemberConnection, MemberRegistry, call_each, on_node_of
from deployments.manager.pool_deployments import PoolDeployments, Waiting
from deployments.manager.shared_pools import SharedPools
from deployments.manager.state import LoadedVersion, ManagerState
from serve_app.backends.base import Device
from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.control.devices import first_device
from serve_app.control.loader import Log
from serve_app.control.pools.registration import Registration, config_without_loading
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.log import logger, printable
from serve_app.core.tasks import spawn
from serve_app.links.affinity import preference
from serve_app.links.replica_set import RoutingPolicy
from serve_app.links.rpc import RpcClosedError
from serve_app.repository.source import ModelSource

_MOST_DEATHS_IN_A_LOAD = 10
_READ_RECORD_S = 10
_STRAGGLERS_S = 0.5
_AS_CLAIMED = Device("CPU", ())
"""Stands in for the device of a model in its own pool, which each replica claims for itself."""


class ClusterHost:
    def __init__(
        self,
        settings: Settings,
        state: ManagerState,
        store: StateStore,
        registry: MemberRegistry,
        deployments: PoolDeployments,
        publish: Callable[[], Awaitable[None]],
        log: Log,
    ) -> None:
        self.shared_pools = SharedPools(settings, state, deployments, log)
        self._settings = settings
        self._state = state
        self._versions = state.versions
        self._store = store
        self._registry = registry
        self._deployments = deployments
        self._publish = publish
        self._blame: defaultdict[str, CrashBlame] = defaultdict(CrashBlame)
        self._inquiries: set[asyncio.Task[None]] = set()

    def _replicas(self, pool: str) -> list[MemberConnection]:
        deployed = self._state.pools.get(pool)
        return self._registry.of(deployed.apps) if deployed else []

    def why_down(self, load_id: str) -> str:
        if (version := self._versions.get(load_id)) is None:
            return ""
        failure = version.failure and f"it failed to load: {version.failure}"
        return version.set_aside or failure or self._deployments.why_down(version.pool)

    async def publish(self) -> None:
        await self._publish()

    async def wake(self, load_id: str) -> None:
        version = self._versions.get(load_id)
        await self._deployments.wake(version.pool if version else "")

    # Starting.

    async def start(
        self, source: ModelSource, version: int, waiting: Waiting, needs_config: bool
    ) -> tuple[str, ModelConfig | None]:
        load_id, source = uuid.uuid4().hex[:16], _editable(source)

        def register(pool: str, device: Device, scales: bool) -> None:
            policy = RoutingPolicy.of(source.config, source.options, source.is_idempotent)
            registration = Registration.of(load_id, source, version, device)
            self._state.add_version(
                LoadedVersion(pool, registration, policy._replace(scales=scales))
            )

        try:
            await asyncio.to_thread(self._store.keep_files, load_id, source)
            if source.pool:
                options = self._settings.for_pool(source.pool)
                has_gpu = bool(options.ray_actor_options.num_gpus)
                device = first_device(source, has_gpu, self._settings)
                pool = await self.shared_pools.running(source.pool, waiting)
                register(pool, device, options.autoscaling_config is not None)
            else:
                pool, scales = load_id[:8], source.options.autoscaling_config is not None
                placed = partial(register, pool, _AS_CLAIMED, scales)
                await self._deployments.start_for_model(pool, source, version, placed, waiting)
            loaded, config = self._versions[load_id], config_without_loading(source)
            config = await self._add_to_replicas(loaded, needs_config and config is None) or config
        except BaseException:
            spawn(self._remove(load_id))
            raise
        loaded.has_served = True
        self._state.changed_versions.add(load_id)
        return load_id, config

    async def config_of(self, load_id: str, asker: str) -> ModelConfig:
        """It is loaded where the asker's requests will run: in the asker, if that can be."""
        await self.wake(load_id)
        if (version := self._versions.get(load_id)) is None:
            raise RequestError("the model was unloaded", Code.UNAVAILABLE)
        pool, name = self._state.pools[version.pool], str(version.registration.id)
        by_id = {each.member.id: each for each in self._replicas(version.pool)}
        ranked = filter(None, pool.replicas([each.member for each in by_id.values()]))
        first = min(ranked, key=lambda replica: preference(name, replica.rank))
        try:
            return await by_id.get(asker, by_id[first.id]).rpc.call(ReplicaApi.config_of, load_id)
        except RpcClosedError:
            cause = f"the replica that was loading model {version.registration.id.name!r} died"
            raise RequestError(cause, Code.UNAVAILABLE) from None

    async def rescale(
        self, load_id: str, source: ModelSource, version: int, waiting: Waiting
    ) -> bool:
        if source.pool:  # It has the shared pool's replicas.
            return True
        pool = self._versions[load_id].pool
        return await self._deployments.rescale(pool, _editable(source), version, waiting)

    async def _add_to_replicas(
        self, version: LoadedVersion, needs_config: bool
    ) -> ModelConfig | None:
        """A replica that joins from now on gets the model with all the others."""
        for _ in range(_MOST_DEATHS_IN_A_LOAD):
            try:
                if needs_config and not self._able_to_load(version.pool):
                    await self._deployments.wake(version.pool)
                answers = [
                    each.rpc.call(ReplicaApi.add_model, version.registration, needs_config)
                    for each in self._able_to_load(version.pool)
                ]
                configs = await asyncio.gather(*answers)
            except RequestError as error:
                raise LoadError(str(error)) from None
            except RpcClosedError:
                await self.deaths_looked_into()
                if version.set_aside:
                    raise LoadError(version.set_aside) from None
            else:
                if configs or not needs_config:
                    return next((config for config in configs if config is not None), None)
        raise LoadError("the replicas of its pool kept dying while it loaded")

    def _able_to_load(self, pool: str) -> list[MemberConnection]:
        """Those that serve. A shared pool's that are starting would not hear of it otherwise."""
        is_shared = pool in self._state.pools and self._state.pools[pool].is_shared
        replicas = self._replicas(pool)
        return [x for x in replicas if x.member.replica or (is_shared and not x.member.has_loaded)]

    def replica_joined(self, pool: str, replica: MemberConnection) -> None:
        versions = (self._versions[load_id] for load_id in self._state.load_ids.get(pool, ()))
        models = [GivenModel(x.registration, x.has_served, x.set_aside) for x in versions]
        others_serve = any(each.member.replica for each in self._replicas(pool))
        replica.rpc.call(ReplicaApi.set_models, models, others_serve)

    def note_load(self, load_id: str, failure: str) -> LoadedVersion | None:
        """Note how a load after the first has ended. Gives the version, if it is in service."""
        version = self._versions.get(load_id)
        if version is None or not version.has_served:
            return None
        if failure and failure != version.failure:
            logger.error("%s", printable(f"{version.registration.id} failed to load: {failure}"))
        version.failure = failure
        self._state.changed_versions.add(load_id)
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
        if suspects:
            names = sorted(str(self._versions[load_id].registration.id) for load_id in suspects)
            logger.warning("It was loading or running %s", printable(", ".join(names[:10])))
        if len(suspects) == 1 and not self._versions[running[0].load_id].has_served:
            cause = (
                "its pool's process died while it loaded: it crashed, exited or ran out of memory"
            )
            self._set_aside(running[0].load_id, cause)
        elif culprit := self._blame[pool].culprit(running, time.monotonic()):
            load_id, deaths = culprit
            died = f"its pool's process died {deaths} times while it ran or loaded"
            cause = f"it was set aside, since {died}"
            self._set_aside(load_id, f"{cause}; mend it or give it `pool: none`, and load it again")
            spawn(self.publish())

    def _set_aside(self, load_id: str, cause: str) -> None:
        version = self._versions[load_id]
        version.set_aside = cause
        self._state.changed_versions.add(load_id)
        if version.has_served:
            logger.error("%s", printable(f"{version.registration.id}: {cause}"))
        if deployed := self._state.pools.get(version.pool):
            deployed.early_deaths = 0  # The others need not wait for it.
        for replica in self._replicas(version.pool):
            replica.rpc.call(ReplicaApi.set_model_aside, load_id, cause)

    # Stopping.

    async def sequences_ended(self, load_id: str) -> None:
        pool = self._versions[load_id].pool
        await call_each(self._registry.subscribers, MemberApi.settled, load_id)
        for _ in range(2):  # A request that starts a sequence may have been on its way.
            await asyncio.sleep(_STRAGGLERS_S)
            await call_each(self._replicas(pool), ReplicaApi.sequences_ended, load_id)

    async def stop(self, load_id: str) -> None:
        """Let the requests finish, and only then tell Serve, which would not wait for them."""
        await call_each(self._registry.subscribers, MemberApi.released, load_id)
        await self._remove(load_id)

    async def _remove(self, load_id: str) -> None:
        version = self._state.remove_version(load_id)
        if version is not None and (pool := self._state.pools.get(version.pool)) is not None:
            if pool.is_shared:
                await call_each(self._replicas(version.pool), ReplicaApi.remove_model, load_id)
                self.shared_pools.delete_if_unused(version.pool)
            elif not pool.stopping:
                await self._deployments.stop(version.pool)
        await asyncio.to_thread(self._store.drop_files, load_id)


def _editable(source: ModelSource) -> ModelSource:
    """A copy, whose config and warnings a placement may add to."""
    return dataclasses.replace(source, config=copy.deepcopy(source.config), warnings=[])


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

"""The model deployment: a replica loads one version of one model, and serves it over links."""

import asyncio
import os
import sys
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import threadpoolctl
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.links.link import Replica
from deployments.links.opening import Address, Listener
from deployments.links.sessions import Sessions
from deployments.membership import Member, Membership
from deployments.placement import Pool
from deployments.routes import Follower
from serve_app import log
from serve_app.errors import LoadError
from serve_app.loading import load
from serve_app.repository.scan import ModelSource
from serve_app.scheduling.sequences import SequenceBatcher
from serve_app.settings import Settings


@dataclass(frozen=True)
class Assignment:
    source: ModelSource
    version: int
    pool: Pool
    settings: Settings
    server: str
    """The Serve application of the manager."""


class ModelReplica:
    async def __init__(self, assignment: Assignment) -> None:  # type: ignore[misc]
        settings = assignment.settings
        log.configure(settings)
        context = serve.get_replica_context()
        manager: DeploymentHandle[Any] = await asyncio.to_thread(
            serve.get_deployment_handle, "manager", assignment.server
        )
        slots = assignment.pool.slots
        slot = slots[context.rank.rank % len(slots)]
        if slot.visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = slot.visible_gpus
        if not assignment.source.options.ray_actor_options.num_cpus:
            _lift_thread_limit()
        self._others = Follower(settings, manager, eager=False)  # For calls to other models.
        try:
            source, version = assignment.source, assignment.version
            model = self._model = await load(source, version, slot.device, settings, self._others)
        except LoadError as error:
            await manager.load_failed.remote(context.app_name, str(error))
            raise LoadError(str(error)) from None

        if isinstance(model.servable, SequenceBatcher):
            model.servable.is_replacement = await manager.has_loaded.remote(context.app_name)
        self._sessions = Sessions(model.servable)
        self._listener = Listener(self._sessions.accept)
        address: Address = await self._listener.listen(settings.local_link)
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        replica = Replica(context.replica_tag, address, model.backend.has_readiness)
        member = Member(context.app_name, context.rank.rank, replica, model.config, gpus)
        self._membership = Membership(manager, member)

    async def __del__(self) -> None:
        if not hasattr(self, "_membership"):
            return
        self._membership.leave()
        del self._membership
        await self._sessions.drain()
        self._listener.close()
        await self._model.unload()
        self._others.stop()


def _lift_thread_limit() -> None:
    """Ray holds a replica that reserves no CPU to one thread. In Triton it may use them all."""
    node = psutil.Process().parent()
    runtime_env = ray.get_runtime_context().runtime_env
    wanted = (node.environ() if node else {}) | runtime_env.get("env_vars", {})
    if "OMP_NUM_THREADS" not in wanted:
        os.environ.pop("OMP_NUM_THREADS", None)
        if "OPENBLAS_NUM_THREADS" not in wanted:  # NumPy's has started already.
            threadpoolctl.threadpool_limits(_usable_cpus(), user_api="blas")


def _usable_cpus() -> int | None:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()

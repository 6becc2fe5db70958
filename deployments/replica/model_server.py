"""What a replica does: it loads one version of one model, and serves it over links."""

import asyncio
import contextlib
import os
import sys
import time
from functools import partial
from pathlib import Path

import ray
import threadpoolctl
from ray import serve

from deployments.autoscaling import LOAD, LoadMeter
from deployments.discovery.assignment import ENVIRONMENT_VARIABLE, Assignment
from deployments.discovery.control_protocol import Activity, ManagerApi
from deployments.discovery.route_subscriber import RouteSubscriber
from deployments.links.connection import Replica
from deployments.links.ray_transport import put_in_store
from deployments.links.sessions import Sessions
from deployments.ray_compat import node_environment
from deployments.replica import watchdog
from serve_app.config.live_settings import LiveSettings
from serve_app.control.model_runner import ModelRunner, load
from serve_app.core import tensors
from serve_app.core.errors import LoadError, RequestError, describe
from serve_app.core.garbage import collect_garbage, keep_freed_memory
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.repository.environments.building import provide
from serve_app.repository.environments.entering import enter
from serve_app.scheduling.sequences import SequenceBatcher
from serve_app.telemetry.counts import ModelKey

_LEAVE_TIMEOUT_S = 6


class ModelServer(RouteSubscriber):
    """Implements `ReplicaApi`, and follows the routes if its model calls other models."""

    def __init__(self, assignment: Assignment) -> None:
        LiveSettings(assignment.settings).configure_logging()
        self._model: ModelRunner | None = None
        self._stopped = False
        tensors.put_in_store = put_in_store
        super().__init__(assignment.settings, assignment.server, eager=False)

    async def start(self, assignment: Assignment) -> None:
        settings, source, spec = assignment.settings, assignment.source, assignment.spec
        context = serve.get_replica_context()
        replica_spec = spec.replica_specs[context.rank.rank % len(spec.replica_specs)]
        if replica_spec.visible_gpus is not None and spec.node == self.transport.node:
            os.environ["CUDA_VISIBLE_DEVICES"] = replica_spec.visible_gpus
        if not source.options.ray_actor_options.num_cpus:
            _share_cores(spec.min_replicas if spec.node else 1)
        try:
            await asyncio.sleep(await self.manager.call(ManagerApi.pause_before_loading))
            restored = await self.manager.call(ManagerApi.folder_as_loaded)
            source.folder = restored or source.folder
            await self._enter_environment(assignment)
            model = await load(source, assignment.version, replica_spec.device, settings, self)
        except Exception as error:
            cause = str(error) if isinstance(error, LoadError | RequestError) else describe(error)
            cause = cause.replace("on this node", f"on node {self.manager.member.host}")
            await self.manager.call(ManagerApi.load_failed, cause)
            raise LoadError(cause) from None

        if isinstance(model.servable, SequenceBatcher):
            model.servable.is_replacement = await self.manager.call(ManagerApi.has_served)
        self._sessions = Sessions(model.servable, model.capacity)
        self._cpu_meter = LoadMeter(time.process_time(), 1)
        scaling = source.options.autoscaling_config
        self._meter = LoadMeter(0, scaling.target_ongoing_requests if scaling else 1)
        address = await self.transport.listen(self._sessions.accept, settings.local_link)
        self._model = model
        keep_freed_memory()
        spawn(collect_garbage(generation=1))  # A model may keep more than is quick to walk.
        if limit_s := source.options.execution_timeout_s:
            spawn(watchdog.exit_if_frozen(limit_s))
        replica = Replica(
            context.replica_tag, address, model.backend.has_readiness, self._sessions.window
        )
        self.manager.update(config=model.config, replica=replica, key=model.key)

    async def _enter_environment(self, assignment: Assignment) -> None:
        """Make the model's Python environment and enter it. A process older than it may exit.

        It comes through the `env_vars` of a `runtime_env`. Ray's `pip` field would copy the
        server's whole venv each time, and could not reach the wheels in a remote model's folder.
        """
        source = assignment.source
        if source.environment is None:
            return
        folder = Path(os.environ[ENVIRONMENT_VARIABLE])
        fetch = partial(source.folder.localize, assignment.settings.model_cache, assignment.version)
        await asyncio.to_thread(provide, source.environment, folder, fetch, __name__)
        if not enter(source.environment, folder):
            logger.info("starting again, to import the environment's packages and not the server's")
            await self.manager.call(ManagerApi.restarting)
            os._exit(0)

    def pending(self) -> list[tuple[ModelKey, int]]:
        own = [(self._model.key, self._model.servable.pending)] if self._model else []
        return own + super().pending()

    def model_is_stuck(self) -> None:
        self._sessions.give_back_all()
        watchdog.exit_soon(log_threads=True)

    async def autoscaling_stats(self) -> dict[str, float]:
        return self._meter.read(self._sessions.busy_s)

    async def stop(self) -> None:
        if self._model is None or self._stopped:
            return
        self._stopped = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.manager.update(replica=None), _LEAVE_TIMEOUT_S)
        await self._sessions.drain(self.data_plane.settings.exit_timeout_secs)
        self.transport.stop_listening()
        await self._model.unload(self.data_plane.settings)
        await self.disconnect()

    # Calls from the manager.

    async def apply_settings(self, live: LiveSettings) -> None:
        """A replica outlives an update of the settings, so it takes up the new ones."""
        await super().apply_settings(live)
        self.data_plane.settings = live.settings

    async def sequences_ended(self) -> None:
        if self._model is not None:
            await self._model.sequences_ended()

    async def callers_gone(self) -> None:
        if self._model is not None:
            await self._sessions.callers_gone()

    async def activity(self) -> Activity:
        assert self._model is not None
        executions, now = self._model.scheduler.executions, time.monotonic()
        oldest = next(iter(executions.running.values()), [])
        return Activity(
            running_s=now - oldest[0].started if oldest else 0,
            abandoned=all(job.request.cancelled for job in oldest),
            waits_for_others=self._model.calls.awaits_responses
            or any(job.stream for job in oldest),
            cpu=self._cpu_meter.read(time.process_time())[LOAD],
            executions=executions.finished,
            longest_s=executions.longest_s,
            last_finished_s=now - executions.last_finished_at,
        )

    async def exit(self, stuck: bool) -> None:
        self._sessions.give_back_all()
        watchdog.exit_soon(log_threads=stuck)

    async def abandon_load(self) -> None:
        """Exit if the model is still loading, which Serve would wait for and cannot interrupt."""
        if self._model is None:
            os._exit(0)


def _share_cores(replicas: int) -> None:
    """Divide the node's cores between a model's replicas, unless the user has set the threads.

    Ray holds a replica that reserves no CPU to one thread, where Triton lets it use every core.
    """
    runtime_env = ray.get_runtime_context().runtime_env
    wanted = node_environment() | runtime_env.get("env_vars", {})
    if "OMP_NUM_THREADS" not in wanted:
        os.environ.pop("OMP_NUM_THREADS", None)
        threads = max(1, _usable_cpus() // max(1, replicas))
        if replicas > 1:
            os.environ["OMP_NUM_THREADS"] = str(threads)
        if "OPENBLAS_NUM_THREADS" not in wanted:  # NumPy's has started already.
            threadpoolctl.threadpool_limits(threads, user_api="blas")


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

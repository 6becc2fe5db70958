"""What the replicas of models and of pools have in common."""

import abc
import asyncio
import contextlib
import os
import time

from ray import serve

from deployments.autoscaling import LOAD, LoadMeter
from deployments.discovery.assignment import Assignment, PoolAssignment
from deployments.discovery.control_protocol import Activity, ManagerApi, ReplicaClaim
from deployments.discovery.route_subscriber import RouteSubscriber
from deployments.replica import watchdog
from deployments.replica.cores import share_cores
from serve_app.config.live_settings import LiveSettings
from serve_app.control.model_runner import ModelRunner
from serve_app.core import log, model_process
from serve_app.core.gpu.driver import usable_gpus
from serve_app.links.sessions import BusyTime

_LEAVE_TIMEOUT_S = 6


class ReplicaServer(RouteSubscriber, abc.ABC):
    """It follows the routes only once a model of its own calls another."""

    def __init__(self, assignment: Assignment | PoolAssignment) -> None:
        log.source = f"[{serve.get_replica_context().deployment}] "
        LiveSettings(assignment.settings).configure_logging()
        super().__init__(assignment.settings, assignment.server, eager=False)
        self.busy_time = BusyTime()
        scaling = assignment.options.autoscaling_config
        self._meter = LoadMeter(0, scaling.target_ongoing_requests if scaling else 1)
        self._cpu_meter = LoadMeter(time.process_time(), 1)
        self._stopped = False
        self._reserves_cpus = bool(assignment.options.ray_actor_options.num_cpus)
        model_process.clear_command_line()

    async def claim(self) -> ReplicaClaim:
        """Learn what to run, and take its cores and GPUs. This comes before CUDA is started."""
        claim = await self.manager.call(ManagerApi.claim)
        self.manager.update(claim=claim)
        if self.manager.member.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(claim.gpus)
        if not self._reserves_cpus:
            share_cores(claim.replicas_on_node)
        return claim

    async def gpus_for_regions(self) -> tuple[str, ...]:
        """Starting CUDA can break a model that forks, so only `allow_client_shm` does that."""
        if self.manager.member.gpus and self.data_plane.settings.allow_client_shm:
            return await asyncio.to_thread(usable_gpus)
        return ()

    @abc.abstractmethod
    async def start(self) -> None: ...

    @abc.abstractmethod
    def give_back_all(self) -> None:
        """The process is about to exit: callers are to send what has not started elsewhere."""

    @abc.abstractmethod
    async def drain_and_unload(self) -> None: ...

    async def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.manager.update(replica=None), _LEAVE_TIMEOUT_S)
        await self.drain_and_unload()
        await self.disconnect()

    async def autoscaling_stats(self) -> dict[str, float]:
        return self._meter.read(self.busy_time.seconds)

    def model_is_stuck(self) -> None:
        self.give_back_all()
        watchdog.exit_soon(log_threads=True)

    def activity_of(self, model: ModelRunner | None) -> Activity:
        cpu = self._cpu_meter.read(time.process_time())[LOAD]
        if model is None:
            return Activity(cpu=cpu)
        executions, now = model.scheduler.executions, time.monotonic()
        oldest = next(iter(executions.running.values()), [])
        return Activity(
            running_s=now - oldest[0].started if oldest else 0,
            abandoned=all(job.request.cancelled for job in oldest),
            waits_for_others=model.calls.awaits_responses or any(job.stream for job in oldest),
            cpu=cpu,
            executions=executions.finished,
            longest_s=executions.longest_s,
            last_finished_s=now - executions.last_finished_at,
        )

    # Calls from the manager.

    async def apply_settings(self, live: LiveSettings) -> None:
        """A replica outlives an update of the settings, so it takes up the new ones."""
        await super().apply_settings(live)
        self.data_plane.settings = live.settings

    async def exit(self, stuck: bool) -> None:
        self.give_back_all()
        watchdog.exit_soon(log_threads=stuck)

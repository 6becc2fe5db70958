"""A host that runs every model in this process."""

import asyncio
import contextlib
import copy
import dataclasses
import os
import time
import uuid
from collections.abc import Callable

import psutil

from serve_app.backends.base import Device
from serve_app.config.live_settings import SettingsChange
from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.control.catalog import Catalog
from serve_app.control.controller import Controller
from serve_app.control.devices import first_device, may_use_gpu
from serve_app.control.model_runner import ModelRunner, load
from serve_app.control.pools.pool import ModelPool
from serve_app.control.pools.pooled_model import PooledModel
from serve_app.control.pools.registration import Registration, config_without_loading
from serve_app.core.errors import Code, RequestError
from serve_app.core.log import logger, printable
from serve_app.core.messages import Servable
from serve_app.core.tasks import spawn
from serve_app.repository.source import ModelSource
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.management import RunningReplica, TelemetrySnapshot
from serve_app.routing.route_table import RouteTable
from serve_app.routing.wait_graph import WaitGraph
from serve_app.scheduling.job import Executor
from serve_app.telemetry.counts import MetricsReport, ModelKey
from serve_app.telemetry.machine import NodeSampler, own_gpu
from serve_app.telemetry.recorder import Recorder
from serve_app.telemetry.trace_file import Record, TraceFiles

_OPTIONS_OF_REPLICAS = {
    *("num_replicas", "autoscaling_config", "max_replicas_per_node", "ray_actor_options"),
    *("health_check_period_s", "health_check_timeout_s", "graceful_shutdown_timeout_s"),
    "idempotent",
}
_NODE = "localhost"


class LocalHost:
    """Model control's `Host`, the pools' `PoolOwner`, and the data plane's `Monitoring`."""

    def __init__(self, settings: Settings, shares_process: bool) -> None:
        self.shares_process = shares_process
        self.runners: dict[str, ModelRunner] = {}
        """By `load_id`, the models that are in no pool."""
        self.pools: dict[str, ModelPool] = {}
        self._catalog = Catalog()
        self.controller = Controller(settings, self, self._catalog)
        self.recorder = Recorder(self._pending)
        self.data_plane = DataPlane(settings, self.controller, self, self.recorder)
        self._trace_files = TraceFiles()
        self.data_plane.runs_models = True
        self._sampler = NodeSampler(_NODE, os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._table = RouteTable(self.data_plane, self._servable)
        self.routes = self._table.routes
        self._waits = WaitGraph(self.routes.steps_of)

    def _pending(self) -> list[tuple[ModelKey, int]]:
        pooled = [each for pool in self.pools.values() for each in pool.pending()]
        return pooled + [(runner.key, runner.servable.pending) for runner in self.runners.values()]

    def _pooled(self, load_id: str) -> PooledModel | None:
        found = (pool.models[load_id] for pool in self.pools.values() if load_id in pool.models)
        return next(found, None)

    def _servable(self, load_id: str) -> Servable:
        return self._pooled(load_id) or self.runners[load_id].servable

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None], needs_config: bool
    ) -> tuple[str, ModelConfig | None]:
        source = dataclasses.replace(source, config=copy.deepcopy(source.config))
        device = await self.device_for(source)
        load_id = uuid.uuid4().hex
        if source.pool:
            registration = Registration.of(load_id, source, version, device)
            return load_id, await self._start_in_pool(source, registration, needs_config)
        self.runners[load_id] = await load(source, version, device, self.data_plane.settings, self)
        return load_id, self.runners[load_id].config

    async def _start_in_pool(
        self, source: ModelSource, registration: Registration, needs_config: bool
    ) -> ModelConfig | None:
        if source.pool not in self.pools:
            budget = self.data_plane.settings.for_pool(source.pool).max_resident_bytes
            budget_or_half = budget or psutil.virtual_memory().total // 2
            self.pools[source.pool] = ModelPool(source.pool, budget_or_half, self)
        pool, config = self.pools[source.pool], config_without_loading(source)
        try:
            model = pool.register(registration)
            return await pool.prepare(model, needs_config and config is None) or config
        except BaseException:
            spawn(pool.remove(registration.load_id))
            raise

    async def config_of(self, load_id: str, asker: str) -> ModelConfig:
        if (model := self._pooled(load_id)) is None:
            raise RequestError("the model was unloaded", Code.UNAVAILABLE)
        return copy.deepcopy(await model.completed_config())

    async def device_for(self, source: ModelSource) -> Device:
        settings, group = self.data_plane.settings, source.config.instance_group[0]
        has_gpu = may_use_gpu(source, settings) and bool(await asyncio.to_thread(own_gpu))
        count = group.count
        device = first_device(source, has_gpu, settings)
        given = source.options.model_dump(include=_OPTIONS_OF_REPLICAS, exclude_unset=True)
        unused = sorted(name for name, value in given.items() if value)
        if len(source.config.instance_group) > 1 or count > group.count or set(group.gpus) - {0}:
            unused.append("the rest of instance_group")
        for name in unused:
            logger.warning("%s: %s has no effect without Ray", source.id, name)
        return device

    async def rescale(
        self, load_id: str, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> bool:
        logger.warning("%s: num_replicas has no effect without Ray", source.id)
        return True

    def why_down(self, load_id: str) -> str:
        model = self._pooled(load_id)
        return f"it failed to load: {model.failure}" if model and model.failure else ""

    async def publish(self) -> None:
        self._table.apply(self._catalog.take_changes())

    async def sequences_ended(self, load_id: str) -> None:
        await self._table.settled(load_id)
        await (self._pooled(load_id) or self.runners[load_id]).sequences_ended()

    async def stop(self, load_id: str) -> None:
        await self._table.settled(load_id)
        for pool in list(self.pools.values()):
            await pool.remove(load_id)
        if load_id in self.runners:
            await self.runners[load_id].servable.drained()
            await self.runners.pop(load_id).unload(self.data_plane.settings)

    async def close(self) -> None:
        await self.controller.close()
        runners, self.runners = self.runners, {}
        await asyncio.gather(*(each.unload(self.data_plane.settings) for each in runners.values()))
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))
        await self.data_plane.tracer.close()

    # For the pools.

    def while_loading(self, load_id: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def wrap_executor(self, load_id: str, timeout_s: float | None, executor: Executor) -> Executor:
        return executor

    def load_ended(self, model: PooledModel, completed: ModelConfig | None) -> None:
        id, load_id = model.registration.id, model.registration.load_id
        if completed is not None:
            spawn(self.controller.complete_config(id, load_id, copy.deepcopy(completed)))
        elif model.failure and load_id in self.routes.load_ids_of(id):
            logger.error("%s", printable(f"{id} failed to load: {model.failure}"))

    # For the data plane and the models.

    def _running(self) -> list[RunningReplica]:
        pooled = [runner for pool in self.pools.values() for runner in pool.runners()]
        routed = [r for id, r in self.runners.items() if id in self.routes.load_ids_of(r.key.id)]
        return [RunningReplica(runner.key, _NODE) for runner in (*routed, *pooled)]

    async def snapshot(self, for_scrape: bool) -> TelemetrySnapshot:
        counters, gauges = self.recorder.report(whole=True) or MetricsReport({}, {})
        settings = self.data_plane.settings
        return TelemetrySnapshot(
            _NODE,
            [_NODE],
            {_NODE: counters},
            {_NODE: gauges},
            self._running(),
            [_NODE],
            self.controller.not_ready(),
            [await asyncio.to_thread(self._sampler.sample, settings)] if for_scrape else [],
        )

    def save_trace(self, records: list[Record]) -> None:
        self._trace_files.save(self.data_plane.tracer.live, records)

    async def change(self, change: SettingsChange) -> None:
        self.data_plane.apply_settings(self.data_plane.tracer.live.changed(change))

    async def subscribe(self) -> None:
        """The one data plane in this process always has the routes."""

    def model_is_stuck(self) -> None:
        logger.warning("in one process, that instance is lost until the execution returns")

    async def find_cycle(
        self, caller: str, callee: str, waited_s: float, for_resource: bool = False
    ) -> list[str]:
        now = time.monotonic()
        return self._waits.add(caller, callee, now - waited_s, now, for_resource)

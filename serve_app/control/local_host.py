"""A host that runs every model in this process."""

import asyncio
import copy
import dataclasses
import time
import uuid
from collections.abc import Callable
from typing import Any

from serve_app.backends import BACKENDS
from serve_app.backends.base import USE_CPU_INSTEAD, Device
from serve_app.config.live_settings import SettingsChange
from serve_app.config.model_config import ConfigError, Group, ModelConfig, runs_on
from serve_app.config.settings import Settings
from serve_app.control.catalog import Catalog
from serve_app.control.controller import Controller
from serve_app.control.model_runner import ModelRunner, load
from serve_app.core.log import logger
from serve_app.repository.source import ModelSource
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.management import RunningReplica, TelemetrySnapshot
from serve_app.routing.routes import Routes, RouteTable
from serve_app.routing.wait_graph import WaitGraph
from serve_app.telemetry.counts import MetricsReport, ModelKey
from serve_app.telemetry.machine import NodeSampler, own_gpu
from serve_app.telemetry.recorder import Recorder

_OPTIONS_OF_REPLICAS = {
    *("num_replicas", "autoscaling_config", "max_replicas_per_node", "ray_actor_options"),
    *("health_check_period_s", "health_check_timeout_s", "graceful_shutdown_timeout_s"),
    "idempotent",
}
_NODE = "localhost"


class LocalHost:
    """Model control's `Host`, the models' `ServerContext`, and the data plane's `Monitoring`."""

    def __init__(self, settings: Settings, shares_process: bool) -> None:
        self.shares_process = shares_process
        self.runners: dict[str, ModelRunner] = {}
        self.routes = Routes()
        self._catalog = Catalog()
        self.controller = Controller(settings, self, self._catalog)
        self.recorder = Recorder(self._pending)
        self.data_plane = DataPlane(settings, self.controller, self, self.recorder)
        self._sampler = NodeSampler(_NODE)
        self._table = RouteTable(self.data_plane)
        self._waits = WaitGraph(lambda label: self.routes.steps_of(label))

    def _pending(self) -> list[tuple[ModelKey, int]]:
        return [(runner.key, runner.servable.pending) for runner in self.runners.values()]

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> tuple[str, ModelConfig]:
        source = dataclasses.replace(source, config=copy.deepcopy(source.config))
        device = await self.device_for(source)
        load_id = uuid.uuid4().hex
        self.runners[load_id] = await load(source, version, device, self.data_plane.settings, self)
        return load_id, self.runners[load_id].config

    async def device_for(self, source: ModelSource) -> Device:
        """The device of the first instance group, with one instance unless they can be threads."""
        config, backend = source.config, BACKENDS[runs_on(source.config)]
        group = config.instance_group[0]
        may_use_gpu = group.kind != Group.KIND_CPU and not self.data_plane.settings.force_cpu
        has_gpu = may_use_gpu and bool(await asyncio.to_thread(own_gpu))
        if group.kind == Group.KIND_GPU and may_use_gpu and not has_gpu:
            cause = f"instance group {group.name!r} needs a GPU, but there is none"
            raise source.file.locate(ConfigError(f"{cause}; {USE_CPU_INSTEAD}", "KIND_GPU"))
        if not (may_use_gpu and group.kind == Group.KIND_MODEL):
            group.kind = Group.KIND_GPU if has_gpu else Group.KIND_CPU
        threads = backend.threaded and not config.HasField("sequence_batching")
        count = (group.count or 1) if threads else 1
        given = source.options.model_dump(include=_OPTIONS_OF_REPLICAS, exclude_unset=True)
        unused = sorted(name for name, value in given.items() if value)
        if len(config.instance_group) > 1 or group.count > count or set(group.gpus) - {0}:
            unused.append("the rest of instance_group")
        for name in unused:
            logger.warning("%s: %s has no effect without Ray", source.id, name)
        kind: Any = Group.Kind.Name(group.kind).removeprefix("KIND_")
        group.count = count
        return Device(kind, tuple(f"{config.name}_0_{index}" for index in range(count)))

    def why_down(self, load_id: str) -> str:
        return ""

    async def publish(self) -> None:
        routes = self.routes = self._catalog.routes()
        self._table.apply(routes, {id: self.runners[id].servable for id in routes.load_ids})

    async def sequences_ended(self, load_id: str) -> None:
        await self._table.settled(load_id)
        await self.runners[load_id].sequences_ended()

    async def stop(self, load_id: str) -> None:
        await self._table.settled(load_id)
        await self.runners[load_id].servable.drained()
        await self.runners.pop(load_id).unload(self.data_plane.settings)

    async def close(self) -> None:
        await self.controller.close()
        runners, self.runners = self.runners, {}
        await asyncio.gather(*(each.unload(self.data_plane.settings) for each in runners.values()))
        await self.data_plane.tracer.close()

    async def snapshot(self, machines: bool) -> TelemetrySnapshot:
        counters, gauges = self.recorder.report(whole=True) or MetricsReport({}, {})
        settings = self.data_plane.settings
        return TelemetrySnapshot(
            _NODE,
            [_NODE],
            {_NODE: counters},
            {_NODE: gauges},
            [RunningReplica(self.runners[load_id].key, _NODE) for load_id in self.routes.load_ids],
            [_NODE],
            self.controller.states(),
            [await asyncio.to_thread(self._sampler.sample, settings)] if machines else [],
        )

    async def change(self, change: SettingsChange) -> None:
        self.data_plane.apply_settings(self.data_plane.tracer.live.changed(change))

    async def subscribe(self) -> None:
        """The one data plane in this process always has the routes."""

    def model_is_stuck(self) -> None:
        logger.warning("in one process, that instance is lost until the execution returns")

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        now = time.monotonic()
        return self._waits.add(caller, callee, now - waited_s, now)

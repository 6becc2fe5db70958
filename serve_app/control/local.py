"""A host that runs every model in this process."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Literal

from serve_app.backends import BACKENDS
from serve_app.backends.base import Device
from serve_app.control.catalog import Catalog
from serve_app.control.controller import Controller
from serve_app.control.routes import Routes, RouteTable
from serve_app.data_plane import DataPlane
from serve_app.loading import LoadedModel, load
from serve_app.repository.config import ModelConfig
from serve_app.repository.source import ModelSource
from serve_app.settings import Settings
from serve_app.telemetry.counts import Report
from serve_app.telemetry.live import Change
from serve_app.telemetry.machine import Sampler
from serve_app.telemetry.operations import Running, Snapshot
from serve_app.telemetry.recorder import Recorder
from serve_app.waits import WaitGraph

_CHECK_PERIOD_S = 0.02
_NODE = "localhost"


class LocalHost:
    """It is also the `Server` of those models, and the data plane's `Operations`."""

    def __init__(self, settings: Settings, kind: Literal["CPU", "GPU"] = "CPU") -> None:
        self.runs: dict[str, LoadedModel] = {}
        self.routes = Routes()
        self._catalog = Catalog()
        self.controller = Controller(settings, self, self._catalog)
        self.recorder = Recorder(lambda: ((m.key, m.servable.pending) for m in self.runs.values()))
        self.data_plane = DataPlane(settings, self.controller, self, self.recorder)
        self._sampler = Sampler(_NODE)
        self._kind = kind
        self._table = RouteTable(self.data_plane)
        self._waits = WaitGraph(lambda label: self.routes.steps_of(label))

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> tuple[str, ModelConfig]:
        config = source.config
        count = (BACKENDS[config.backend].threaded and config.instance_group[0].count) or 1
        device = Device(self._kind, tuple(f"{config.name}_0_{index}" for index in range(count)))
        run = uuid.uuid4().hex
        self.runs[run] = await load(source, version, device, self.data_plane.settings, self)
        return run, self.runs[run].config

    async def publish(self) -> None:
        routes = self.routes = self._catalog.routes()
        self._table.apply(routes, {run: self.runs[run].servable for run in routes.runs})

    async def sequences_ended(self, run: str) -> None:
        await self._table.settled()
        while self.runs[run].open_sequences:
            await asyncio.sleep(_CHECK_PERIOD_S)

    async def stop(self, run: str) -> None:
        await self._table.settled()
        while self.runs[run].servable.unfinished:
            await asyncio.sleep(_CHECK_PERIOD_S)
        await self.runs.pop(run).unload()

    async def close(self) -> None:
        await self.controller.close()
        while self.runs:
            await self.runs.popitem()[1].unload()
        await self.data_plane.tracer.close()

    async def snapshot(self, machines: bool) -> Snapshot:
        counters, gauges = self.recorder.report(whole=True) or Report({}, {})
        settings = self.data_plane.settings
        return Snapshot(
            _NODE,
            [_NODE],
            {_NODE: counters},
            {_NODE: gauges},
            [Running(self.runs[run].key, _NODE) for run in self.routes.runs],
            [_NODE],
            self.controller.states(),
            [await asyncio.to_thread(self._sampler.sample, settings)] if machines else [],
        )

    async def change(self, change: Change) -> None:
        self.data_plane.adopt(self.data_plane.tracer.live.changed(change))

    async def plane(self) -> DataPlane:
        return self.data_plane

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        now = time.monotonic()
        return self._waits.add(caller, callee, now - waited_s, now)

"""The whole server on a thread of the test's process, with plain schedulers in place of links."""

import asyncio
import sys
import threading
import time

import uvloop

from serve_app.backends import BACKENDS
from serve_app.backends.base import Device
from serve_app.data_plane import DataPlane, Model
from serve_app.errors import LoadError
from serve_app.frontends.grpc_server import GrpcServer
from serve_app.frontends.http_server import HttpServer
from serve_app.loading import load
from serve_app.repository.ensembles import plan_ensembles
from serve_app.repository.scan import scan
from serve_app.scheduling.ensemble import Ensemble
from serve_app.settings import Settings
from serve_app.waits import WaitGraph
from tests.support.client import Client, free_ports

# One for all servers, because grpc.aio ties its poller to every loop that it has seen.
LOOP = uvloop.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP).result()


class Others:
    def __init__(self, plane):
        self._plane = plane
        self._waits = WaitGraph(lambda label: ())

    async def plane(self):
        return self._plane

    async def find_cycle(self, caller, callee, waited_s):
        return self._waits.add(caller, callee, time.monotonic() - waited_s, time.monotonic())


class LocalServer:
    """Raises the LoadError of any model that fails. `kind` is the device to claim."""

    def __init__(self, repo, kind="CPU", **settings):
        ports = free_ports()
        self.plane = DataPlane(Settings(model_repository=repo.path, **ports, **settings))
        self.client = Client(**ports)
        self.client.server = self
        self.loaded = {}
        self._others = Others(self.plane)
        self._servers = [HttpServer(self.plane), GrpcServer(self.plane)]
        self._path = list(sys.path)
        run(self._start(kind))

    async def _start(self, kind):
        settings, models, ensembles = self.plane.settings, [], []
        for name, source in scan(settings).items():
            if isinstance(source, LoadError):
                raise source
            if source.is_ensemble:
                ensembles.append(source)
                continue
            threaded = BACKENDS[source.config.backend].threaded
            count = (threaded and source.config.instance_group[0].count) or 1
            device = Device(kind, tuple(f"{name}_0_{index}" for index in range(count)))
            for version in source.versions:
                loaded = self.loaded[name, version] = await load(
                    source, version, device, settings, self._others
                )
                models.append(Model(loaded.config, version, source.labels, loaded.servable))
        plans = plan_ensembles(ensembles, {key: each.config for key, each in self.loaded.items()})
        for source in ensembles:
            plan = plans[source.config.name]
            if isinstance(plan, LoadError):
                raise plan
            ensemble = Ensemble(source.config, 1, plan, self.plane)
            models.append(Model(source.config, 1, source.labels, ensemble))
        self.plane.update(models)
        for server in self._servers:
            await server.start()

    def queued(self, name):
        """How many requests wait for version 1 of a model."""
        servable = self.loaded[name, 1].servable
        return servable._count if hasattr(servable, "_count") else len(servable._queue)

    def stop(self, grace_s=1):
        async def stopping(servers, loaded):
            self.plane.stopping = True
            await asyncio.gather(*(server.stop(grace_s) for server in servers))
            await asyncio.gather(*(model.unload() for model in loaded))

        servers, self._servers = self._servers, []
        run(stopping(servers, self.loaded.values() if servers else []))
        sys.path[:] = self._path

"""The whole server on a thread of the test's process, with plain schedulers in place of links."""

import asyncio
import sys
import threading

import uvloop

from serve_app.backends import BACKENDS
from serve_app.backends.base import Device
from serve_app.data_plane import DataPlane, Model
from serve_app.errors import LoadError
from serve_app.frontends.grpc_server import GrpcServer
from serve_app.frontends.http_server import HttpServer
from serve_app.loading import load
from serve_app.repository.scan import scan
from serve_app.settings import Settings
from tests.support.client import Client, free_ports

# One for all servers, because grpc.aio ties its poller to every loop that it has seen.
LOOP = uvloop.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP).result()


class LocalServer:
    """Raises the LoadError of any model that fails. `kind` is the device to claim."""

    def __init__(self, repo, kind="CPU", **settings):
        ports = free_ports()
        self.plane = DataPlane(Settings(model_repository=repo.path, **ports, **settings))
        self.client = Client(**ports)
        self.client.server = self
        self.loaded = {}
        self._servers = [HttpServer(self.plane), GrpcServer(self.plane)]
        self._path = list(sys.path)
        run(self._start(kind))

    async def _start(self, kind):
        settings, models = self.plane.settings, []
        for name, source in scan(settings).items():
            if isinstance(source, LoadError):
                raise source
            threaded = BACKENDS[source.config.backend].threaded
            count = (threaded and source.config.instance_group[0].count) or 1
            device = Device(kind, tuple(f"{name}_0_{index}" for index in range(count)))
            for version in source.versions:
                loaded = self.loaded[name, version] = await load(source, version, device, settings)
                models.append(Model(loaded.config, version, source.labels, loaded.scheduler))
        self.plane.update(models)
        for server in self._servers:
            await server.start()

    def queued(self, name):
        """How many requests wait for version 1 of a model."""
        return len(self.loaded[name, 1].scheduler._queue)

    def stop(self, grace_s=1):
        async def stopping(servers, loaded):
            self.plane.stopping = True
            await asyncio.gather(*(server.stop(grace_s) for server in servers))
            await asyncio.gather(*(model.unload() for model in loaded))

        servers, self._servers = self._servers, []
        run(stopping(servers, self.loaded.values() if servers else []))
        sys.path[:] = self._path

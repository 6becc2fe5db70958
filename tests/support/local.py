"""The whole server on a thread of the test's process, with plain schedulers in place of links."""

import asyncio
import threading

import uvloop

from serve_app.backends import BACKENDS
from serve_app.backends.base import Device
from serve_app.config.model_config import runs_on
from serve_app.config.settings import Settings
from serve_app.control.local_host import LocalHost
from serve_app.core.errors import LoadError
from serve_app.frontends.frontends import Frontends
from serve_app.routing.data_plane import DataPlane
from tests.support.client import Client, free_ports
from tests.support.imports import ImportState

LOOP = uvloop.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP).result()


class _Host(LocalHost):
    """It claims that kind of device for every model, whatever the machine has."""

    kind = "CPU"

    async def device_for(self, source):
        config = source.config
        count = (BACKENDS[runs_on(config)].threaded and config.instance_group[0].count) or 1
        return Device(self.kind, tuple(f"{config.name}_0_{index}" for index in range(count)))


class LocalServer:
    """Raises the LoadError of any model that fails. `kind` is the device to claim."""

    def __init__(self, repo, kind="CPU", ports=None, **settings):
        ports = ports or free_ports()
        self.host = _Host(Settings(**{"model_repository": repo.path} | ports | settings), False)
        self.host.kind = kind
        self.plane = self.host.data_plane
        self.client = Client(**ports)
        self.client.server = self
        self.frontends = Frontends(self.plane)
        self._imports = ImportState()
        run(self._start())

    async def _start(self):
        rows = await self.host.controller.start_up()
        failures = [row.reason for row in rows if row.state != "READY"]
        if failures and self.plane.settings.exit_on_error:
            await self.host.close()
            self._imports.restore()
            raise LoadError(failures[0])
        self.host.controller.start_polling()
        await self.frontends.start("tests")

    @property
    def loaded(self):
        routes = (route for route in self.host.routes.routes if route.load_ids)
        return {
            (each.id.name, each.version): self.host.runners[each.load_ids[0]] for each in routes
        }

    def queued(self, name):
        """How many requests wait for version 1 of a model."""
        servable = self.loaded[name, 1].servable
        return servable._count if hasattr(servable, "_count") else len(servable._queue)

    def hand_over(self, grace_s=None):
        """To new frontends on the same ports, as from one ingress to its sibling."""
        plane = DataPlane(self.plane.settings, self.plane.control, self.host, self.host.recorder)
        plane.update(self.plane.models)
        old, self.frontends = self.frontends, Frontends(plane)
        run(self.frontends.start("tests"))
        run(old.stop(grace_s))

    def stop(self, grace_s=1):
        run(self.frontends.stop(grace_s))
        run(self.host.close())
        self._imports.restore()

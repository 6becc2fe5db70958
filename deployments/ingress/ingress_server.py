"""What an ingress does: it opens the ports, and is a replica of the pool `ingress`."""

import asyncio
import contextlib
import gc
import sys
import time

import ray

from deployments.autoscaling import LoadMeter
from deployments.discovery.assignment import Assignment
from deployments.discovery.control_protocol import ManagerApi, RoutingUpdate
from deployments.discovery.route_subscriber import RouteSubscriber
from deployments.replica import watchdog
from deployments.replica.replica_server import ReplicaServer
from serve_app.config.live_settings import LiveSettings
from serve_app.config.serve_options import INGRESS_POOL
from serve_app.config.settings import Settings
from serve_app.control.placement import place_ingress
from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.frontends.frontends import Frontends
from serve_app.frontends.ports import addresses

_SWITCH_INTERVAL_S = 0.0005
"""How long a model's Python code keeps the GIL from the event loop. Python's default is 5 ms."""
_LAST_ANSWERS_S = 2


class IngressServer(ReplicaServer):
    def __init__(self, settings: Settings, server: str) -> None:
        options, spec = settings.for_pool(INGRESS_POOL), place_ingress(settings, "")
        super().__init__(Assignment(INGRESS_POOL, options, spec, settings, server), eager=True)
        self.frontends = Frontends(self.data_plane)
        self._outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._ingresses = 0
        sys.setswitchinterval(_SWITCH_INTERVAL_S)

    async def open(self, quiet: bool) -> None:
        """As in Triton, the ports open when the models have loaded. Raises LoadError."""
        settings = self.data_plane.settings
        await self.subscribe()
        await self.start()
        try:
            # A constructor's error is the only text that an application can put in Serve's status.
            if cause := await self.manager.call(ManagerApi.start_up_delay) or await self._outcome:
                raise LoadError(cause)
            await self.has_joined.wait()
            await self._open_ports(quiet)
        except LoadError:
            await self.stop()
            raise
        self.manager.update(accepts=True)
        if not self.pool.models:  # A frozen model could never be freed.
            gc.freeze()
        scaling = settings.ingress_options.autoscaling_config
        self._meter = LoadMeter(self._busy_s(), scaling.target_cpu if scaling else 1)
        if not quiet:
            logger.info("%s", addresses(settings))

    async def _open_ports(self, quiet: bool) -> None:
        owner = f"{ray.get_runtime_context().gcs_address} {self.store.server}"
        try:
            await self.frontends.start(owner)
        except LoadError as error:
            if not quiet:
                logger.error("%s", error)
            raise

    async def close(self) -> None:
        """Its clients' requests end first, since they may need its models."""
        self.manager.update(accepts=False)
        await self.frontends.stop()
        await self.stop()

    def oldest_generation(self) -> int:
        """A full collection frees the tensors in old cycles, but would walk a model's objects."""
        return 1 if self.pool.models else 2

    def _busy_s(self) -> float:
        """Its load is its CPU time, since one core is what bounds an ingress."""
        return time.process_time() - self.transport.poller.idle_s

    def exit_soon(self, stuck: bool) -> None:
        """Other models' requests get a moment to finish."""

        async def finish_and_exit() -> None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.frontends.stop(), _LAST_ANSWERS_S)
            watchdog.exit_soon(log_threads=stuck)

        self.sessions.give_back_all()
        spawn(finish_and_exit())

    # Calls from the manager.

    async def apply_routes(self, update: RoutingUpdate) -> None:
        await super().apply_routes(update)
        # During an update, the first routes may come from the manager that is being replaced.
        if update.started_with == self.data_plane.settings and not self._outcome.done():
            self._outcome.set_result(update.fatal)
        if update.ingresses > self._ingresses > 0:
            self.frontends.rebalance()
        self._ingresses = update.ingresses

    async def apply_settings(self, live: LiveSettings) -> None:
        """Unlike a replica it keeps its settings, since an update replaces it."""
        await RouteSubscriber.apply_settings(self, live)

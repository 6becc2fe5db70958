"""The ingress deployment: it opens the v2 ports itself, in place of Serve's proxy."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from deployments.autoscaling import LoadMeter
from deployments.discovery.control_protocol import ManagerApi, RoutingUpdate
from deployments.discovery.route_subscriber import RouteSubscriber
from deployments.ingress.serve_proxy import ProxiedResponse
from serve_app.api.service import InferenceService
from serve_app.config.live_settings import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core import log, messages
from serve_app.core.errors import LoadError, RequestError
from serve_app.core.garbage import collect_garbage, keep_freed_memory
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.frontends.frontends import Frontends
from serve_app.frontends.ports import addresses

SUCCESSORS_S = 30


class Ingress(RouteSubscriber):
    async def __init__(self, settings: Settings, quiet: bool, manager: object) -> None:  # type: ignore[misc]
        """`manager` is an argument only so that Serve deploys it with the application."""
        LiveSettings(settings).configure_logging()
        server = serve.get_replica_context().app_name
        self._outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._ingresses = 0
        super().__init__(settings, server, eager=True)
        self._frontends = Frontends(self.data_plane)
        await self.subscribe()
        # A constructor's error is the only text that an application can put in Serve's status.
        if cause := await self.manager.call(ManagerApi.start_up_delay):
            raise LoadError(cause)
        # As in Triton, the ports open when the models have loaded. Only then is the app RUNNING.
        if fatal := await self._outcome:
            raise LoadError(fatal)
        try:
            await self._frontends.start(f"{ray.get_runtime_context().gcs_address} {server}")
        except LoadError as error:
            if not quiet:
                logger.error("%s", error)
            raise
        self.manager.update(accepts=True)
        keep_freed_memory()
        spawn(collect_garbage(generation=2))
        scaling = settings.ingress_options.autoscaling_config
        self._meter = LoadMeter(self._busy_s(), scaling.target_cpu if scaling else 1)
        if not quiet:
            logger.info("%s", addresses(settings))

    async def apply_routes(self, update: RoutingUpdate) -> None:
        await super().apply_routes(update)
        # During an update, the first routes may come from the manager that is being replaced.
        if update.started_with == self.data_plane.settings and not self._outcome.done():
            self._outcome.set_result(update.fatal)
        if update.ingresses > self._ingresses > 0:
            self._frontends.rebalance()
        self._ingresses = update.ingresses

    # Calls from Serve.

    async def __call__(self, request: Request) -> Response:
        return ProxiedResponse(self._frontends.http_api, self.data_plane.settings)

    async def infer(
        self, name: str, version: str, request: messages.Request, stream: bool
    ) -> AsyncIterator[messages.Response]:
        """Inference for `deployments.handle`, whose other calls go to `call_method`."""
        arrived: asyncio.Queue[messages.Response] = asyncio.Queue()

        def respond(response: messages.Response) -> None:
            response.answered_by = None  # It cannot leave this process.
            arrived.put_nowait(response)

        InferenceService(self.data_plane).submit(name, version, request, stream, respond)
        try:
            while not (response := await arrived.get()).final:
                yield response
                request.acknowledge()
        except BaseException:
            request.cancel()
            raise
        yield response

    async def call_method(self, method: str, *args: Any) -> Any:
        try:
            return await InferenceService(self.data_plane).call_method(method, *args)
        except RequestError as error:
            return log.for_client(error)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Report CPU time as the load, since one core is what bounds an ingress."""
        return self._meter.read(self._busy_s())

    def _busy_s(self) -> float:
        return time.process_time() - self.transport.poller.idle_s

    async def __del__(self) -> None:
        with contextlib.suppress(Exception):  # Serve itself may be shutting down.
            await asyncio.wait_for(_successors_started(self.store.server), SUCCESSORS_S)
        self.manager.update(accepts=False)
        await self._frontends.stop()
        await self.disconnect()


async def _successors_started(server: str) -> None:
    """Wait for all new ingresses, since the one that Serve has started may be on another node."""
    while True:
        status = (await asyncio.to_thread(serve.status)).applications[server]
        states = status.deployments["ingress"].replica_states.items()
        if status.status == "DELETING" or not any(n for state, n in states if state == "STARTING"):
            return
        await asyncio.sleep(0.2)  # Serve has no event for a change of status.

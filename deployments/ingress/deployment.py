"""The ingress deployment. It passes Serve's calls on to a server on its own loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from deployments.ingress.ingress_server import IngressServer
from deployments.ingress.serve_proxy import ProxiedResponse
from deployments.replica.deployment import new_loop
from serve_app.api.service import InferenceService
from serve_app.config.settings import Settings
from serve_app.core import log, messages
from serve_app.core.errors import RequestError
from serve_app.core.tasks import on_loop

SUCCESSORS_S = 30


class Ingress:
    async def __init__(self, settings: Settings, quiet: bool, manager: object) -> None:  # type: ignore[misc]
        """`manager` is an argument only so that Serve deploys it with the application."""
        self._app = serve.get_replica_context().app_name
        self._loop, self._is_open = new_loop(), False
        await on_loop(self._loop, self._start(settings, quiet))

    async def _start(self, settings: Settings, quiet: bool) -> None:
        self._server = IngressServer(settings, self._app)
        self._service = InferenceService(self._server.data_plane)
        await self._server.open(quiet)
        self._is_open = True

    async def __call__(self, request: Request) -> Response:
        server = self._server
        return ProxiedResponse(self._loop, server.frontends.http_api, server.data_plane.settings)

    async def infer(
        self, name: str, version: str, request: messages.Request, stream: bool
    ) -> AsyncIterator[messages.Response]:
        """Inference for `deployments.handle`, whose other calls go to `call_method`."""
        arrived: asyncio.Queue[messages.Response] = asyncio.Queue()
        to_serve, to_server = asyncio.get_running_loop(), self._loop

        def respond(response: messages.Response) -> None:
            response.answered_by = None  # It cannot leave this process.
            to_serve.call_soon_threadsafe(arrived.put_nowait, response)

        submit = self._service.submit
        to_server.call_soon_threadsafe(submit, name, version, request, stream, respond)
        try:
            while not (response := await arrived.get()).final:
                yield response
                to_server.call_soon_threadsafe(request.acknowledge)
        except BaseException:
            to_server.call_soon_threadsafe(request.cancel)
            raise
        yield response

    async def call_method(self, method: str, *args: Any) -> Any:
        try:
            return await on_loop(self._loop, self._service.call_method(method, *args))
        except RequestError as error:
            return log.for_client(error)

    async def check_health(self) -> None:
        """Serve replaces an ingress whose loop no longer turns."""
        await on_loop(self._loop, asyncio.sleep(0))

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return await on_loop(self._loop, self._server.autoscaling_stats())

    async def __del__(self) -> None:
        if self._is_open:
            with contextlib.suppress(Exception):  # Serve itself may be shutting down.
                await asyncio.wait_for(_successors_started(self._app), SUCCESSORS_S)
            await on_loop(self._loop, self._server.close())


async def _successors_started(server: str) -> None:
    """Wait for all new ingresses, since the one that Serve has started may be on another node."""
    while True:
        status = (await asyncio.to_thread(serve.status)).applications[server]
        states = status.deployments["ingress"].replica_states.items()
        if status.status == "DELETING" or not any(n for state, n in states if state == "STARTING"):
            return
        await asyncio.sleep(0.2)  # Serve has no event for a change of status.

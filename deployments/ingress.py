"""The ingress deployment: it opens the v2 ports itself, in place of Serve's proxy."""

import asyncio
import gc
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.report import addresses
from deployments.routes import Follower
from serve_app import log
from serve_app.errors import LoadError
from serve_app.frontends import ports
from serve_app.frontends.grpc_server import GrpcServer
from serve_app.frontends.http_server import HttpServer
from serve_app.log import logger
from serve_app.runtime_folder import runtime_folder
from serve_app.settings import Settings
from serve_app.tasks import spawn


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, manager: DeploymentHandle[Any], quiet: bool
    ) -> None:
        log.configure(settings)
        self._follower = Follower(settings, manager, eager=True)
        self._servers: list[HttpServer | GrpcServer] = []
        # As in Triton, the ports open when the models have loaded.
        self._plane = await self._follower.plane()
        owner = f"{ray.get_runtime_context().gcs_address} {serve.get_replica_context().app_name}"
        try:
            folder = runtime_folder()
            self._claims = [ports.claim(each, owner, folder) for each in ports.endpoints(settings)]
        except LoadError as error:
            if not quiet:
                logger.error("%s", error)
            raise
        kinds = ((HttpServer, settings.allow_http), (GrpcServer, settings.allow_grpc))
        for server in [kind(self._plane) for kind, allowed in kinds if allowed]:
            await server.start()
            self._servers.append(server)
        spawn(_collect_garbage())
        if not quiet:
            logger.info("%s", addresses(settings))

    async def __del__(self) -> None:
        servers, self._servers = self._servers, []
        if servers:
            self._plane.stopping = True
            grace_s = self._plane.settings.exit_timeout_secs
            await asyncio.gather(*(server.stop(grace_s) for server in servers))
        self._follower.stop()


async def _collect_garbage() -> None:
    gc.freeze()  # What exists by now stays, so collections need not walk it again.
    gc.set_threshold(20_000)  # Above what the requests in flight hold, which is no garbage.
    while True:
        # A failed request's traceback can pin its tensors in the object store, while an idle
        # server allocates too little for a collection to come by itself.
        await asyncio.sleep(5)
        gc.collect()

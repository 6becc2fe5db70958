"""What the manager publishes, and how a caller's data plane follows it."""

import asyncio
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.links.link import Link
from deployments.links.opening import Address
from serve_app.data_plane import DataPlane, Model
from serve_app.errors import LoadError
from serve_app.log import logger
from serve_app.repository.config import ModelConfig
from serve_app.tasks import spawn

_RETRY_S = 0.5


@dataclass(frozen=True)
class Route:
    """One loaded version of a model."""

    key: str
    """The same for as long as the same load serves."""
    config: ModelConfig
    version: int
    labels: dict[str, list[str]]
    replicas: dict[str, Address]


@dataclass(frozen=True)
class Routes:
    revision: str
    routes: list[Route]
    failed: list[str]
    fatal: str = ""
    """Why the server must not start, if it must not."""


class Follower:
    """Keeps a data plane's models in step with the manager. Requests never wait on this."""

    def __init__(self, plane: DataPlane, manager: DeploymentHandle[Any]) -> None:
        self._plane = plane
        self._manager = manager
        self._revision = ""
        self._models: dict[str, tuple[Model, Link]] = {}
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the models of the start-up have loaded or failed."""
        routes = await self._next()
        if routes.fatal:
            raise LoadError(routes.fatal)
        self._apply(routes)
        self._following = spawn(self._follow())

    def stop(self) -> None:
        if self._following is not None:
            self._following.cancel()
        self._apply(Routes("", [], []))

    async def _follow(self) -> None:
        while True:
            self._apply(await self._next())

    async def _next(self) -> Routes:
        while True:
            try:
                routes: Routes | None = await self._manager.routes.remote(self._revision)
            except Exception as error:
                logger.debug("the manager did not answer: %s", error)
                await asyncio.sleep(_RETRY_S)
            else:
                if routes is not None:
                    return routes

    def _apply(self, routes: Routes) -> None:
        self._revision = routes.revision
        before, self._models = self._models, {}
        for route in routes.routes:
            if route.key in before:
                model, link = before.pop(route.key)
            else:
                link = Link(route.config.name)
                model = Model(route.config, route.version, route.labels, link)
            link.set_replicas(route.replicas)
            self._models[route.key] = (model, link)
        for _, link in before.values():
            link.set_replicas({})
        self._plane.update((model for model, _ in self._models.values()), routes.failed)

"""What the manager publishes, and how a caller's data plane follows it."""

import asyncio
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.links.link import Link, Replica
from serve_app.data_plane import DataPlane, Model
from serve_app.errors import LoadError
from serve_app.log import logger
from serve_app.repository.config import ModelConfig
from serve_app.repository.ensemble_plan import Plan
from serve_app.scheduling.ensemble import Ensemble
from serve_app.settings import Settings
from serve_app.tasks import spawn

_RETRY_S = 0.5


@dataclass(frozen=True)
class Route:
    """One loaded version of a model."""

    config: ModelConfig
    version: int
    labels: dict[str, list[str]]
    replicas: list[Replica | None]
    plan: Plan | None

    def serves_the_same_as(self, other: "Route") -> bool:
        return (self.config, self.labels, self.plan) == (other.config, other.labels, other.plan)


@dataclass(frozen=True)
class Routes:
    revision: str
    routes: list[Route]
    failed: list[str]
    fatal: str = ""
    """Why the server must not start, if it must not."""


class Follower:
    """Keeps a data plane's models in step with the manager. Requests never wait on this."""

    def __init__(self, settings: Settings, manager: DeploymentHandle[Any], eager: bool) -> None:
        """An `eager` one connects to every replica, and not only to those that it comes to call."""
        self._plane = DataPlane(settings)
        self._manager = manager
        self._eager = eager
        self._revision = ""
        self._models: dict[tuple[str, int], tuple[Route, Model, Link]] = {}
        self._following: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._fatal = ""

    async def plane(self) -> DataPlane:
        """Begin to follow. This waits until the models of the start-up have loaded or failed."""
        self._following = self._following or spawn(self._follow())
        await self._started.wait()
        if self._fatal:
            raise LoadError(self._fatal)
        return self._plane

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        try:
            return list(await self._manager.find_cycle.remote(caller, callee, waited_s))
        except Exception as error:
            logger.debug("the manager did not answer: %s", error)
            return []

    def stop(self) -> None:
        if self._following is not None:
            self._following.cancel()
        self._apply(Routes("", [], []))

    async def _follow(self) -> None:
        while True:
            try:
                routes: Routes | None = await self._manager.routes.remote(self._revision)
            except Exception as error:
                logger.debug("the manager did not answer: %s", error)
                await asyncio.sleep(_RETRY_S)
                continue
            if routes is not None:
                self._fatal = self._fatal if self._started.is_set() else routes.fatal
                self._apply(routes)
                self._started.set()

    def _apply(self, routes: Routes) -> None:
        self._revision = routes.revision
        before, self._models = self._models, {}
        for route in routes.routes:
            key = (route.config.name, route.version)
            kept = key in before and before[key][0].serves_the_same_as(route)
            _, _, link = self._models[key] = before.pop(key) if kept else self._build(route)
            link.set_replicas(route.replicas)
        for _, _, link in before.values():
            link.set_replicas([])
        self._plane.update((model for _, model, _ in self._models.values()), routes.failed)

    def _build(self, route: Route) -> tuple[Route, Model, Link]:
        link = Link(route.config, self._eager)  # An ensemble's stays empty.
        ensemble = route.plan and Ensemble(route.config, route.version, route.plan, self._plane)
        return route, Model(route.config, route.version, route.labels, ensemble or link), link

"""What model control publishes, and how a data plane follows it."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from serve_app.data_plane import DataPlane, Model
from serve_app.messages import Servable
from serve_app.repository.config import ModelConfig
from serve_app.repository.ensemble_plan import Plan, Step
from serve_app.repository.model_id import ModelId
from serve_app.scheduling.ensemble import Ensemble
from serve_app.scheduling.handover import Handover
from serve_app.tasks import spawn


@dataclass(frozen=True)
class Route:
    """One loaded version of a model."""

    id: ModelId
    version: int
    config: ModelConfig
    labels: dict[str, list[str]]
    runs: tuple[str, ...] = ()
    """What runs it and then, newest first, what ran it before and still has sequences."""
    takes_new: bool = True
    """Whether new sequences start on the first run, and not on the second."""
    plan: Plan | None = None
    """What an ensemble has in place of runs."""


@dataclass(frozen=True)
class Routes:
    routes: list[Route] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    @property
    def runs(self) -> set[str]:
        return {run for route in self.routes for run in route.runs}

    def of_step(self, step: Step) -> Route:
        found = (
            x for x in self.routes if x.id == step.model and step.version in ("", str(x.version))
        )
        return max(found, key=lambda route: route.version)

    def steps_of(self, label: str) -> Iterator[str]:
        """The labels of the models that an ensemble runs."""
        for route in self.routes:
            if route.plan is not None and route.id.label(route.version) == label:
                for step in map(self.of_step, route.plan.steps.values()):
                    yield step.id.label(step.version)


class RouteTable:
    """Makes a data plane's models out of routes. One whose route is the same stays as it is."""

    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        self._built: dict[tuple[ModelId, int], tuple[Route, Model]] = {}
        self._unfinished: set[asyncio.Task[None]] = set()

    def apply(self, routes: Routes, servables: Mapping[str, Servable]) -> None:
        """`servables` has one for each run."""
        before, self._built = self._built, {}

        def model_for(route: Route) -> Model:
            key = (route.id, route.version)
            if key not in self._built:
                steps = route.plan.steps if route.plan else {}
                models = {index: model_for(routes.of_step(step)) for index, step in steps.items()}
                known, model = before.get(key, (None, None))
                if model is None or known != route or _steps(model) != models:
                    servable = _servable(route, servables, models, model)
                    model = Model(self._plane, *key, route.config, route.labels, servable)
                self._built[key] = (route, model)
            return self._built[key][1]

        models = set(map(model_for, routes.routes))
        self._plane.update(models, routes.failed)
        for _, model in before.values():
            if model not in models and isinstance(model.servable, Ensemble):
                self._unfinished.add(task := spawn(model.servable.finished()))
                task.add_done_callback(self._unfinished.discard)

    async def settled(self) -> None:
        """Waits until no ensemble can still send a request by the routes that were replaced."""
        if self._unfinished:
            await asyncio.wait(self._unfinished)


def _steps(model: Model) -> dict[int, Model]:
    return model.servable.models if isinstance(model.servable, Ensemble) else {}


def _servable(
    route: Route, servables: Mapping[str, Servable], steps: dict[int, Model], before: Model | None
) -> Servable:
    if route.plan is not None:
        ensemble = Ensemble(route.id.label(route.version), route.config, route.plan, steps)
        if before is not None and isinstance(before.servable, Ensemble):
            ensemble.take_turns_with(before.servable)
        return ensemble
    if len(route.runs) > 1:
        return Handover([servables[run] for run in route.runs], route.takes_new)
    return servables[route.runs[0]]

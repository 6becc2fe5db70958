"""What model control publishes, and how a data plane follows it."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from serve_app.config.model_config import ModelConfig
from serve_app.core.messages import Servable
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import spawn
from serve_app.repository.ensemble_plan import Plan, Step
from serve_app.routing.data_plane import DataPlane, ServedModel
from serve_app.routing.ensemble import Ensemble
from serve_app.routing.sequence_handover import SequenceHandover


@dataclass(frozen=True)
class Route:
    """One loaded version of a model."""

    id: ModelId
    version: int
    config: ModelConfig
    labels: dict[str, list[str]]
    load_ids: tuple[str, ...] = ()
    """Its current load and then, newest first, the earlier loads that still have sequences."""
    starts_sequences: bool = True
    """Whether new sequences start on the first of `load_ids`, and not on the second."""
    plan: Plan | None = None
    """An ensemble's steps. An ensemble has no `load_ids`."""


@dataclass(frozen=True)
class Routes:
    routes: list[Route] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    @property
    def load_ids(self) -> set[str]:
        return {load_id for route in self.routes for load_id in route.load_ids}

    def of_step(self, step: Step) -> Route:
        named = (route for route in self.routes if route.id == step.model)
        found = (route for route in named if step.version in ("", str(route.version)))
        return max(found, key=lambda route: route.version)

    def load_ids_behind(self, route: Route) -> set[str]:
        """The loaded versions that a route's requests can reach, through ensembles at any depth."""
        steps = map(self.of_step, route.plan.steps.values()) if route.plan else ()
        return set(route.load_ids).union(*map(self.load_ids_behind, steps))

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
        self._built: dict[tuple[ModelId, int], tuple[Route, ServedModel]] = {}
        self._routes = Routes()
        self._unfinished: dict[asyncio.Task[None], set[str]] = {}
        """For each replaced ensemble that still has requests, the `load_ids` that it calls."""

    def apply(self, routes: Routes, servables: Mapping[str, Servable]) -> None:
        """Update the data plane to these routes. `servables` has one for each `load_id`."""
        before, self._built = self._built, {}
        replaced, self._routes = self._routes, routes

        def model_for(route: Route) -> ServedModel:
            key = (route.id, route.version)
            if key not in self._built:
                steps = route.plan.steps if route.plan else {}
                models = {index: model_for(routes.of_step(step)) for index, step in steps.items()}
                known, model = before.get(key, (None, None))
                if model is None or known != route or _steps(model) != models:
                    servable = _servable(route, servables, models, model)
                    model = ServedModel(self._plane, *key, route.config, route.labels, servable)
                self._built[key] = (route, model)
            return self._built[key][1]

        models = set(map(model_for, routes.routes))
        self._plane.update(models, routes.failed)
        for route, model in before.values():
            if model not in models and isinstance(model.servable, Ensemble):
                task = spawn(model.servable.drained())
                self._unfinished[task] = replaced.load_ids_behind(route)
                task.add_done_callback(self._unfinished.pop)

    async def settled(self, load_id: str) -> None:
        """Wait until no replaced ensemble can still send a request to this loaded version."""
        if tasks := [task for task, called in self._unfinished.items() if load_id in called]:
            await asyncio.wait(tasks)


def _steps(model: ServedModel) -> dict[int, ServedModel]:
    return model.servable.models if isinstance(model.servable, Ensemble) else {}


def _servable(
    route: Route,
    servables: Mapping[str, Servable],
    steps: dict[int, ServedModel],
    before: ServedModel | None,
) -> Servable:
    if route.plan is not None:
        ensemble = Ensemble(route.id.label(route.version), route.config, route.plan, steps)
        if before is not None and isinstance(before.servable, Ensemble):
            ensemble.latest_in_sequence = before.servable.latest_in_sequence
        return ensemble
    if len(route.load_ids) > 1:
        loaded_versions = [servables[load_id] for load_id in route.load_ids]
        return SequenceHandover(loaded_versions, route.starts_sequences)
    return servables[route.load_ids[0]]

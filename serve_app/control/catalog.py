"""What model control knows of each model. It does no I/O, and can be pickled for a successor."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import LoadError, is_transient
from serve_app.core.model_id import ModelId, candidates
from serve_app.repository.ensemble_plan import Plan
from serve_app.repository.ensembles import plan_ensembles
from serve_app.repository.source import ModelSource
from serve_app.routing.management import IndexEntry, ModelState
from serve_app.routing.routes import Route, Routes

UNLOADED = "unloaded"


@dataclass
class VersionEntry:
    load_id: str
    """The host's name for the loaded version."""
    config: ModelConfig
    """The config as the backend completed it."""
    draining: tuple[str, ...] = ()
    """The loaded versions that this one replaced and that have open sequences, newest first."""
    starts_sequences: bool = True
    """Whether new sequences start here. False until every caller knows this loaded version."""


@dataclass
class LoadedModel:
    """The result of a successful load: a model's loaded versions, or an ensemble."""

    root: str
    """The location of the model's repository."""
    overridden: bool
    digests: dict[int, str]
    labels: dict[str, list[str]]
    versions: dict[int, VersionEntry]
    ensemble: ModelSource | None

    @property
    def load_ids(self) -> set[str]:
        return {id for each in self.versions.values() for id in (each.load_id, *each.draining)}


@dataclass
class CatalogEntry:
    loaded: LoadedModel | None = None
    plan: Plan | None = None
    """An ensemble's plan. The ensemble serves only while it has one."""
    failure: str = ""
    """Why the last load failed, or why the ensemble has no plan."""
    non_serving: dict[int | None, tuple[ModelState, str]] = field(default_factory=dict)
    """The state and reason of each version that does not serve."""
    requested: bool = False
    """Whether it was loaded by name, and not only as an ensemble's step."""
    required: bool = False
    """Whether the server is unready without it."""

    @property
    def serving(self) -> list[int]:
        if self.loaded is None or (self.loaded.ensemble and not self.plan):
            return []
        return sorted(self.loaded.digests)


@dataclass
class Catalog:
    entries: dict[ModelId, CatalogEntry] = field(default_factory=dict)
    start_up_models: set[ModelId] = field(default_factory=set)
    """The models that the last start-up was to load."""

    def entry(self, id: ModelId) -> CatalogEntry:
        return self.entries.setdefault(id, CatalogEntry())

    def loaded(self) -> dict[ModelId, LoadedModel]:
        return {id: entry.loaded for id, entry in self.entries.items() if entry.loaded}

    def load_ids(self) -> set[str]:
        return {load_id for each in self.loaded().values() for load_id in each.load_ids}

    def drop_lost_models(self, alive: set[str]) -> None:
        """Forget each model with a loaded version that was ended from outside: not `alive`."""
        lost = {id for id, each in self.loaded().items() if not each.load_ids <= alive}
        if lost and not alive:
            lost = set(self.entries)
        for id in lost:
            del self.entries[id]
            self.start_up_models.discard(id)
        self.replan()

    def plans(self, changes: dict[ModelId, LoadedModel]) -> dict[ModelId, Plan | LoadError]:
        """The plan, or the error, that each ensemble would have after these changes."""
        loaded = self.loaded() | changes
        models: dict[ModelId, dict[int, ModelConfig] | str] = {
            id: f"it failed to load: {entry.failure}" if entry.failure else "it is not loaded"
            for id, entry in self.entries.items()
        }
        for id, each in loaded.items():
            models[id] = {number: version.config for number, version in each.versions.items()}
        return plan_ensembles((each.ensemble for each in loaded.values() if each.ensemble), models)

    def replan(self) -> list[ModelId]:
        """Plan every ensemble again. Returns those that served until now, and no longer can."""
        lost = []
        for id, plan in self.plans({}).items():
            entry = self.entries[id]
            if isinstance(plan, LoadError):
                if entry.plan is not None:
                    lost.append(id)
                entry.plan, entry.failure = None, str(plan)
            else:
                entry.plan, entry.failure = plan, ""
        return lost

    def dependents(self, name: str, others: Collection[ModelSource]) -> list[ModelId]:
        """The steps that were loaded only for the ensembles of this name, at any depth.

        `others` are models that count as loaded, though they are not yet or no longer.
        """
        loaded = self.loaded()
        known = {*loaded, *(source.id for source in others)}
        steps = {id: steps_of(each.ensemble, known) for id, each in loaded.items()}
        for source in others:
            steps[source.id] = steps.get(source.id, set()) | steps_of(source, known)
        unloading = candidates(name, None, known)
        for id in unloading:
            needed = {step for user in steps if user not in unloading for step in steps[user]}
            unused = steps[id] - needed - set(unloading)
            unloading += [step for step in unused if not self.entry(step).requested]
        return [id for id in unloading if id.name != name]

    def outage(self) -> str:
        """Why a model that the server needs does not serve, if the cause may pass by itself."""
        for id, entry in self.entries.items():
            if entry.required and not entry.serving and is_transient(entry.failure):
                return f"{id} failed to load: {entry.failure}"
        return ""

    def routes(self) -> Routes:
        routes = [route for id, entry in self.entries.items() for route in _routes(id, entry)]
        failed = [
            id.name for id, e in self.entries.items() if e.required and e.failure and not e.serving
        ]
        return Routes(routes, failed)

    def rows(self, id: ModelId) -> list[IndexEntry]:
        entry = self.entries.get(id, CatalogEntry())
        states = dict(entry.non_serving)
        if entry.loaded is not None:
            state: tuple[ModelState, str] = ("READY", "")
            if not entry.serving:
                state = ("UNAVAILABLE", entry.failure)
            states |= dict.fromkeys(entry.loaded.digests, state)
        if not states:
            return [IndexEntry(id.name)]
        ordered = sorted(states, key=lambda version: version or 0)
        return [IndexEntry(id.name, version, *states[version]) for version in ordered]


def steps_of(source: ModelSource | None, known: Iterable[ModelId]) -> set[ModelId]:
    """The models that an ensemble's steps can mean. Any other model has none."""
    if source is None:
        return set()
    names = {step.model_name for step in source.config.ensemble_scheduling.step}
    return {id for name in names for id in candidates(name, source.id.namespace, known)}


def _routes(id: ModelId, entry: CatalogEntry) -> Iterator[Route]:
    loaded = entry.loaded
    for number in entry.serving:
        assert loaded is not None
        if loaded.ensemble and entry.plan:
            config = ModelConfig()
            config.CopyFrom(loaded.ensemble.config)
            config.model_transaction_policy.decoupled = entry.plan.decoupled
            yield Route(id, number, config, loaded.labels, plan=entry.plan)
        else:
            version = loaded.versions[number]
            load_ids = (version.load_id, *version.draining)
            yield Route(
                id, number, version.config, loaded.labels, load_ids, version.starts_sequences
            )

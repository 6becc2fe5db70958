"""What model control knows of each model. It does no I/O, and can be pickled for a successor."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from serve_app.config.model_config import ModelConfig
from serve_app.control.digests import Candidate
from serve_app.core.errors import LoadError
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
    """The host's name for what runs it."""
    config: ModelConfig
    """As its backend completed it."""
    earlier: tuple[str, ...] = ()
    """The runs that it replaced and that still have open sequences, newest first."""
    takes_new: bool = True
    """False until every caller knows that a sequence may be on this run."""


@dataclass
class LoadedModel:
    """What a successful load leaves: versions that run, or an ensemble."""

    location: str
    overridden: bool
    digests: dict[int, str]
    labels: dict[str, list[str]]
    versions: dict[int, VersionEntry]
    ensemble: ModelSource | None

    @classmethod
    def of(cls, candidate: Candidate, versions: dict[int, VersionEntry]) -> "LoadedModel":
        source = candidate.source
        ensemble = source if source.is_ensemble else None
        return cls(
            source.folder.location,
            source.overridden,
            candidate.digests,
            source.labels,
            versions,
            ensemble,
        )

    @property
    def load_ids(self) -> set[str]:
        return {
            load_id for each in self.versions.values() for load_id in (each.load_id, *each.earlier)
        }


@dataclass
class CatalogEntry:
    loaded: LoadedModel | None = None
    plan: Plan | None = None
    """An ensemble serves while it has one."""
    failure: str = ""
    """Why the last load failed, or why the ensemble has no plan."""
    others: dict[int | None, tuple[ModelState, str]] = field(default_factory=dict)
    """The state and reason of the versions that do not serve."""
    asked: bool = False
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
    at_start: set[ModelId] = field(default_factory=set)
    """Those that the last start-up was to load."""

    def entry(self, id: ModelId) -> CatalogEntry:
        return self.entries.setdefault(id, CatalogEntry())

    def loaded(self) -> dict[ModelId, LoadedModel]:
        return {id: entry.loaded for id, entry in self.entries.items() if entry.loaded}

    def load_ids(self) -> set[str]:
        return {load_id for each in self.loaded().values() for load_id in each.load_ids}

    def forget_all_but(self, alive: set[str]) -> None:
        """The models whose runs were ended from outside, as if they had never been loaded."""
        lost = {id for id, each in self.loaded().items() if not each.load_ids <= alive}
        for id in list(self.entries) if lost and not alive else lost:
            del self.entries[id]
            self.at_start.discard(id)
        self.replan()

    def plans(self, changes: dict[ModelId, LoadedModel]) -> dict[ModelId, Plan | LoadError]:
        """Of every ensemble, were those changes made."""
        loaded = self.loaded() | changes
        models: dict[ModelId, dict[int, ModelConfig] | str] = {
            id: f"it failed to load: {entry.failure}" if entry.failure else "it is not loaded"
            for id, entry in self.entries.items()
        }
        for id, each in loaded.items():
            models[id] = {number: version.config for number, version in each.versions.items()}
        return plan_ensembles((each.ensemble for each in loaded.values() if each.ensemble), models)

    def replan(self) -> list[ModelId]:
        """Gives the ensembles that served until now, and no longer can."""
        lost = []
        for id, plan in self.plans({}).items():
            entry = self.entries[id]
            if isinstance(plan, LoadError):
                lost += [id] * (entry.plan is not None)
                entry.plan, entry.failure = None, str(plan)
            else:
                entry.plan, entry.failure = plan, ""
        return lost

    def with_dependents(self, ids: Iterable[ModelId]) -> list[ModelId]:
        """Those, and the steps that were loaded for them and that no other ensemble runs."""
        loaded = self.loaded()
        steps = {id: steps_of(each.ensemble, loaded) for id, each in loaded.items()}
        going = list(ids)
        for id in going:
            needed = {step for user in steps if user not in going for step in steps[user]}
            unused = steps.get(id, set()) - needed - set(going)
            going += [step for step in unused if not self.entries[step].asked]
        return going

    def routes(self) -> Routes:
        routes = [route for id, entry in self.entries.items() for route in _routes(id, entry)]
        failed = [
            id.name for id, e in self.entries.items() if e.required and e.failure and not e.serving
        ]
        return Routes(routes, failed)

    def rows(self, id: ModelId) -> list[IndexEntry]:
        entry = self.entries.get(id, CatalogEntry())
        states = dict(entry.others)
        if entry.loaded is not None:
            state: tuple[ModelState, str] = ("READY", "")
            if not entry.serving:
                state = ("UNAVAILABLE", entry.failure)
            states |= dict.fromkeys(entry.loaded.digests, state)
        ordered = sorted(states, key=lambda version: version or 0)
        return [IndexEntry(id.name, version, *states[version]) for version in ordered] or [
            IndexEntry(id.name)
        ]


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
            load_ids = (version.load_id, *version.earlier)
            yield Route(id, number, version.config, loaded.labels, load_ids, version.takes_new)

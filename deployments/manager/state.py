"""What a manager saves for its successor, as a log of changes. Each record is saved whole."""

import asyncio
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from deployments.discovery.state_store import StateStore
from deployments.manager.pool import Pool
from serve_app.control.catalog import Catalog, CatalogEntry
from serve_app.control.pools.registration import Registration
from serve_app.core.model_id import ModelId
from serve_app.links.replica_set import RoutingPolicy

_MOST_RECORDS = 500
_SMALL_LOG_BYTES = 2**20


@dataclass
class LoadedVersion:
    """The manager's record of one load of one model version."""

    pool: str
    """The id of its pool."""
    registration: Registration
    policy: RoutingPolicy
    has_served: bool = False
    failure: str = ""
    """Why a replica last failed to load it, unless one has loaded it since."""
    set_aside: str = ""
    """Why its pool no longer runs it."""


class _Record(NamedTuple):
    entries: dict[ModelId, CatalogEntry | None]
    versions: dict[str, LoadedVersion | None]
    start_up_models: set[ModelId] | None
    """None if they are as before."""
    pools: dict[str, Pool]
    started: str
    fatal: str


@dataclass
class ManagerState:
    catalog: Catalog = field(default_factory=Catalog)
    pools: dict[str, Pool] = field(default_factory=dict)
    versions: dict[str, LoadedVersion] = field(default_factory=dict)
    load_ids: dict[str, set[str]] = field(default_factory=dict)
    """The keys of `versions`, by the id of each one's pool."""
    changed_versions: set[str] = field(default_factory=set)
    """The `load_ids` in `versions`, or gone from it, that are yet to be saved."""
    started: str = ""
    """The deployment whose start-up is over."""
    fatal: str = ""

    def add_version(self, version: LoadedVersion) -> None:
        self.versions[version.registration.load_id] = version
        self.load_ids.setdefault(version.pool, set()).add(version.registration.load_id)

    def remove_version(self, load_id: str) -> LoadedVersion | None:
        if (version := self.versions.pop(load_id, None)) is not None:
            self.changed_versions.add(load_id)
            self.load_ids[version.pool].remove(load_id)
            if not self.load_ids[version.pool]:
                del self.load_ids[version.pool]
        return version

    def apply(self, record: _Record) -> None:
        for id, entry in record.entries.items():
            if entry is not None:
                self.catalog.put(id, entry)
        for load_id, version in record.versions.items():
            self.remove_version(load_id)
            if version is not None:
                self.add_version(version)
        if record.start_up_models is not None:
            self.catalog.start_up_models = record.start_up_models
        self.pools = record.pools
        self.started, self.fatal = record.started, record.fatal


class StateLog:
    def __init__(self, store: StateStore) -> None:
        """This blocks, to read what a predecessor saved."""
        self._store = store
        self._log, records = store.state_log()
        self.state = ManagerState()
        for record in records:
            self.state.apply(pickle.loads(record))
        self._records = self._bytes = self._first_bytes = 0
        self._start_up_models: set[ModelId] = set()

    async def save(self, changed: Iterable[ModelId]) -> None:
        """Append the changes, or start a new log if this one has grown long. One call at a time."""
        state = self.state
        versions, state.changed_versions = state.changed_versions, set()
        is_long = self._bytes > 3 * max(self._first_bytes, _SMALL_LOG_BYTES)
        # If the write fails, no record counts as written, so the next call saves everything.
        index, self._records = self._records, 0
        if 0 < index < _MOST_RECORDS and not is_long:
            record = self._pickled(changed, versions, is_first=False)
            await asyncio.to_thread(self._store.append_state, self._log, index, record)
            self._records, self._bytes = index + 1, self._bytes + len(record)
        else:
            record = self._pickled(state.catalog.entries, state.versions, is_first=True)
            await asyncio.to_thread(self._store.start_state_log, self._log + 1, record)
            self._log, self._records = self._log + 1, 1
            self._bytes = self._first_bytes = len(record)

    def _pickled(self, models: Iterable[ModelId], versions: Iterable[str], is_first: bool) -> bytes:
        state, start_up_models = self.state, None
        if is_first or state.catalog.start_up_models != self._start_up_models:
            start_up_models = self._start_up_models = set(state.catalog.start_up_models)
        record = _Record(
            {id: state.catalog.entries.get(id) for id in models},
            {load_id: state.versions.get(load_id) for load_id in versions},
            start_up_models,
            state.pools,
            state.started,
            state.fatal,
        )
        return pickle.dumps(record)

"""Fixing, at a load, which bytes a model is. Everything here blocks on storage or on the Hub."""

import copy
import dataclasses
import math
from collections.abc import Collection
from pathlib import Path

from serve_app.config.hub_source import COMMIT_PARAMETER, HubSource
from serve_app.config.model_config import runs_on
from serve_app.repository.source import ModelSource
from serve_app.storage import hub
from serve_app.storage.folder import Folder, LocalFolder
from serve_app.storage.snapshot import FolderSnapshot

# The bytes of each model's files that are kept whole, for a node that has no copy of them.
_KEPT_BYTES = 8 * 2**20
_KEPT_IN_A_POOL_BYTES = 256 * 1024
KEPT_ON_DEMAND_BYTES = 32 * 1024

_HASHED_ON_DEMAND_BYTES = 2**30
"""Shared among the models of one load. Hashing all would read files that nobody may ask for."""


def pin(source: ModelSource, cache: Path, models_in_load: int) -> ModelSource:
    """The source with its commit on the Hub, and with snapshots of its local files.

    A cloud store's listing and an upload name their bytes already. Raises LoadError or OSError.
    """
    if source.is_ensemble:
        return source
    source = dataclasses.replace(source)
    if source.options.source and runs_on(source.config) == "huggingface":
        _pin_commit(source, HubSource.parse(source.options.source))
    if not source.options.copy_files:
        return source
    room, most_hashed = _KEPT_IN_A_POOL_BYTES if source.pool else _KEPT_BYTES, math.inf
    if source.on_demand:
        room = KEPT_ON_DEMAND_BYTES
        most_hashed = max(room, _HASHED_ON_DEMAND_BYTES / models_in_load)

    def take(folder: Folder, versions: Collection[int]) -> FolderSnapshot:
        return FolderSnapshot.take(folder, versions, cache, room, most_hashed)

    if folder := source.folder.on_disk():
        source.snapshot = take(folder, source.versions)
    if source.custom_backend and source.custom_backend.home:
        source.backend_snapshot = take(
            LocalFolder(str(source.custom_backend.home)), source.versions
        )
    return source


def _pin_commit(source: ModelSource, named: HubSource) -> None:
    variables = (source.options.ray_actor_options.runtime_env or {}).get("env_vars") or {}
    commit = hub.resolve(named, variables)
    pinned = str(named._replace(revision=commit))
    source.options = source.options.model_copy(update={"source": pinned})
    source.config = copy.deepcopy(source.config)
    source.config.parameters[COMMIT_PARAMETER].string_value = commit

"""Telling whether a model has changed since it was loaded."""

import hashlib
from typing import NamedTuple, TypeAlias

from serve_app.config.model_config import CONFIG_FILE, ModelConfig
from serve_app.config.route_options import ROUTE_FIELDS
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId
from serve_app.repository.pinning import KEPT_ON_DEMAND_BYTES, pin
from serve_app.repository.scan import Found
from serve_app.repository.source import OPTIONS_FILE, ModelSource
from serve_app.storage.folder import of_other_version

# The settings whose change reloads a model.
# The others take effect without a reload, or reach a model through its options.
_LOAD_SETTINGS = {
    "disable_auto_complete_config",
    "force_cpu",
    "rate_limit",
    "rate_limit_resource",
    "local_link",
    "tcp_link",
    "gpu_staging",
    "allow_client_shm",
}


class Candidate(NamedTuple):
    source: ModelSource
    digests: dict[int, str]
    """A digest for each version. While that stays the same, the version need not load again."""
    needs_config: bool = False
    """Whether to load a model on demand at once, if only that gives its config."""


Candidates: TypeAlias = dict[ModelId, Candidate | LoadError]


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def with_digests(found: Found, settings: Settings) -> Candidates:
    """Pin each model, and add a digest of its config, settings and files. This blocks."""

    def candidate(source: ModelSource | LoadError) -> Candidate | LoadError:
        try:
            return (
                source if isinstance(source, LoadError) else _digest(source, settings, len(found))
            )
        except LoadError as error:
            return error
        except OSError as error:
            return LoadError(str(error))

    return {id: candidate(source) for id, source in found.items()}


def _digest(source: ModelSource, settings: Settings, models_in_load: int) -> Candidate:
    # The stamps come first, so that the next load notices an edit made in between.
    stamps, custom = source.folder.stamps(), source.custom_backend
    backend_stamps = custom and (custom.home, sorted(custom.stamps().items()))
    source = pin(source, settings.model_cache, models_in_load)
    config = ModelConfig()
    config.CopyFrom(source.config)
    config.ClearField("version_policy")
    is_stateful = config.HasField("sequence_batching")  # Its sequences are divided among replicas.
    without_reload = set(ROUTE_FIELDS) if is_stateful else {*ROUTE_FIELDS, "num_replicas"}
    common = (
        source.folder.location,
        config.SerializeToString(deterministic=True),
        source.options.model_dump_json(exclude=without_reload),
        source.environment and source.environment.name,
        source.pool and settings.for_pool(source.pool).model_dump_json(),
        settings.model_dump_json(include=_LOAD_SETTINGS),
        sorted(settings.for_backend(config.backend).items()),
        backend_stamps,
    )
    # A write through a memory map can leave a file's stamp as it was. Which larger files of a
    # model on demand are hashed differs from load to load.
    listing = source.snapshot.listing if source.snapshot else {}
    contents = {
        path: stamp.tag
        for path, stamp in listing.items()
        if not source.on_demand or stamp.size <= KEPT_ON_DEMAND_BYTES
    }
    paths = [path for path in sorted(stamps) if path not in (CONFIG_FILE, OPTIONS_FILE)]
    files = [
        (path, stamps[path], contents.get(path))
        for path in paths
        if not path.startswith("configs/")
    ]
    digests = {
        version: digest(common, [x for x in files if not of_other_version(x[0], version)])
        for version in source.versions
    }
    return Candidate(source, digests)

"""Telling the user when a repository would gain much from a pool."""

from collections.abc import Iterable

from serve_app.config.model_config import runs_on
from serve_app.config.settings import Settings
from serve_app.repository.pooling import choose_pool, default_pool
from serve_app.repository.source import ModelSource

_MANY_VERSIONS = 10
_PROCESS_MB = 100


def pool_advice(sources: Iterable[ModelSource], settings: Settings) -> str:
    """The flag that would save many processes, with the reason; or nothing."""
    pool = default_pool(settings) or "main"
    defaults = settings.model_defaults.model_copy(update={"pool": pool, "pool_python": True})
    if_pooled = settings.model_copy(update={"model_defaults": defaults})
    candidates = [
        source
        for source in sources
        if not (source.pool or source.is_ensemble or source.environment)
        and choose_pool(source.config, source.own_options, False, if_pooled).pool
    ]
    native = [source for source in candidates if runs_on(source.config) != "python"]
    if _versions(native) >= _MANY_VERSIONS:
        count, options = _versions(native), f"pool: {pool}"
    elif _versions(candidates) >= _MANY_VERSIONS:
        count, options = _versions(candidates), f"pool: {pool}, pool_python: true"
    else:
        return ""
    flag = f"add --model-defaults '{{{options}}}'"
    if settings.model_defaults.model_fields_set:
        flag = f"add '{options}' to --model-defaults"
    cost = f"about {count * _PROCESS_MB / 1000:.1f} GB in all, and seconds each to start"
    return f"{count} models take a process each: {cost}. To run them in one pool, {flag}"


def _versions(sources: list[ModelSource]) -> int:
    return sum(len(source.versions) for source in sources)

"""The device of a model that shares its process: in a pool, or without Ray."""

from typing import Any

from serve_app.backends import BACKENDS
from serve_app.backends.base import USE_CPU_INSTEAD, Device
from serve_app.config.model_config import ConfigError, Group, runs_on
from serve_app.config.settings import Settings
from serve_app.repository.source import ModelSource


def may_use_gpu(source: ModelSource, settings: Settings) -> bool:
    return source.config.instance_group[0].kind != Group.KIND_CPU and not settings.force_cpu


def first_device(source: ModelSource, has_gpu: bool, settings: Settings) -> Device:
    """The device of the first instance group, with one instance unless they can be threads.

    This completes that group in the config.
    """
    config, backend = source.config, BACKENDS[runs_on(source.config)]
    group, may = config.instance_group[0], may_use_gpu(source, settings)
    if group.kind == Group.KIND_GPU and may and not has_gpu:
        cause = f"instance group {group.name!r} needs a GPU, but there is none"
        raise source.file.locate(ConfigError(f"{cause}; {USE_CPU_INSTEAD}", "KIND_GPU"))
    is_automatic = group.kind == Group.KIND_AUTO and not source.options.ray_actor_options.num_gpus
    if not (may and group.kind == Group.KIND_MODEL):
        group.kind = Group.KIND_GPU if may and has_gpu else Group.KIND_CPU
    if not backend.threaded or config.HasField("sequence_batching"):
        group.count = 1
    elif not group.count:
        as_on_ray = source.pool and group.kind == Group.KIND_CPU
        group.count = backend.default_cpu_count if as_on_ray else 1
    kind: Any = Group.Kind.Name(group.kind).removeprefix("KIND_")
    names = tuple(f"{config.name}_0_{index}" for index in range(group.count))
    return Device(kind, names, is_automatic)

"""From `instance_group` and `serve.yaml` to replicas and GPUs. It does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from deployments.resources import Cluster
from serve_app.backends import BACKENDS
from serve_app.backends.base import USE_CPU_INSTEAD, Device
from serve_app.repository.config import ConfigError, Group, runs_on
from serve_app.repository.source import ModelSource
from serve_app.settings import Settings

DEFAULT_GPU_FRACTION = 0.01
"""Small enough that Ray's accounting refuses no repository that Triton would fit on a GPU."""
_OR_WAIT = "set --wait-for-gpus true if GPUs will come"


@dataclass(frozen=True)
class Slot:
    """What one replica runs."""

    device: Device
    visible_gpus: str | None = None
    """Its CUDA_VISIBLE_DEVICES, where Ray's choice will not do."""


@dataclass(frozen=True)
class Pool:
    """One Serve deployment. The replica of rank n runs slot n."""

    slots: tuple[Slot, ...]
    num_gpus: float
    least: int
    """The replicas that it always has."""
    node: str
    """Where the slots' `visible_gpus` hold."""


class _Instance(NamedTuple):
    name: str
    kind: Any
    gpu: int
    visible_gpus: str | None


def _is_pinned(source: ModelSource, cluster: Cluster) -> bool:
    """Whether Manta chooses the model's GPUs, as Triton would, instead of Ray."""
    return bool(cluster.gpu_names) and not wants_whole_gpus(source)


def wants_whole_gpus(source: ModelSource) -> bool:
    return (source.options.ray_actor_options.num_gpus or 0) >= 1


def place(source: ModelSource, cluster: Cluster, settings: Settings) -> list[Pool]:
    """The pools of each version. This settles the config's groups, and may add warnings."""
    asked = source.options.ray_actor_options.num_gpus
    instances: dict[bool, list[_Instance]] = {}
    for group in source.config.instance_group:
        _settle(group, source, cluster, settings)
        if not group.passive:
            uses_gpu = group.kind != Group.KIND_CPU and cluster.has_gpus and asked != 0
            instances.setdefault(uses_gpu, []).extend(_instances(group, source, cluster))
    if not instances:
        raise ConfigError("every instance group is passive", "passive")
    by_default = settings.model_defaults.ray_actor_options.num_gpus
    if asked and asked != by_default and True not in instances:
        source.warnings.append("num_gpus has no effect, since the model runs on the CPU")
    pools, scaling = [], source.options.autoscaling_config
    for uses_gpu, found in instances.items():
        slots, num_gpus = _slots(found, source), (asked or DEFAULT_GPU_FRACTION) * uses_gpu
        least = scaling.min_replicas if scaling else len(slots)
        pools.append(Pool(slots, num_gpus, least, cluster.only_node))
        if not cluster.expects_gpus:
            _reserve(pools[-1], cluster)
    return pools


def _settle(group: Group, source: ModelSource, cluster: Cluster, settings: Settings) -> None:
    def fault(cause: str, *path: str) -> ConfigError:
        message = f"instance group {group.name!r} {cause}; {USE_CPU_INSTEAD}"
        return ConfigError(message, "instance_group", *path)

    asked = source.options.ray_actor_options.num_gpus
    pinned = _is_pinned(source, cluster)
    absent = [gpu for gpu in group.gpus if pinned and gpu not in cluster.shared_gpus]
    free = bool(cluster.shared_gpus) if pinned else cluster.has_gpus
    if settings.force_cpu:
        group.kind = Group.KIND_CPU
    elif group.kind == Group.KIND_AUTO:
        on_gpu = bool(asked) or (cluster.has_gpus and asked is None and not absent)
        group.kind = Group.KIND_GPU if on_gpu else Group.KIND_CPU

    if group.kind != Group.KIND_GPU:
        del group.gpus[:]
    elif asked == 0:
        raise fault("is KIND_GPU, but num_gpus is 0", "KIND_GPU")
    elif not free:
        lack = f"the cluster has no GPU; {_OR_WAIT}"
        if pinned:
            lack = "other models have every GPU to themselves"
        raise fault(f"needs a GPU, but {lack}", "KIND_GPU")
    elif absent:
        raise fault(
            f"asks for GPU {absent[0]}, but those on offer are {cluster.shared_gpus}", "gpus"
        )
    elif pinned and not group.gpus:
        group.gpus.extend(cluster.shared_gpus)
    elif not pinned and group.gpus:
        source.warnings.append(
            f"Ray chooses the GPUs of instance group {group.name!r}: only their number counts"
        )
    if group.count < 1:
        on_cpu = group.kind == Group.KIND_CPU
        group.count = BACKENDS[runs_on(source.config)].default_cpu_count if on_cpu else 1


def _instances(group: Group, source: ModelSource, cluster: Cluster) -> Iterator[_Instance]:
    # Ray packs fractions onto its first GPU, and cannot be asked for a certain one.
    pinned = _is_pinned(source, cluster)
    kind = Group.Kind.Name(group.kind).removeprefix("KIND_")
    everything = ",".join(cluster.gpu_names[gpu] for gpu in cluster.shared_gpus)
    for index in range(group.count):
        for gpu in group.gpus or [0]:
            visible = None
            if pinned and kind != "CPU":
                visible = cluster.gpu_names[gpu] if kind == "GPU" else everything
            yield _Instance(f"{group.name}_{index}", kind, gpu, visible)


def _slots(instances: list[_Instance], source: ModelSource) -> tuple[Slot, ...]:
    """A replica for each instance or, where instances can be threads, for each device."""
    # A sequence's slot is in one instance, which may keep state of its own.
    stateful = source.config.HasField("sequence_batching")
    threaded = BACKENDS[runs_on(source.config)].threaded and not stateful
    replicas: dict[object, list[_Instance]] = {}
    for number, instance in enumerate(instances):
        replicas.setdefault((instance.kind, instance.gpu) if threaded else number, []).append(
            instance
        )
    planned = list(replicas.values())
    slots = []
    scaling = source.options.autoscaling_config
    for rank in range(
        scaling.max_replicas if scaling else source.options.num_replicas or len(planned)
    ):
        lap, index = divmod(rank, len(planned))
        names = tuple(f"{each.name}_{lap}" if lap else each.name for each in planned[index])
        first = planned[index][0]
        slots.append(Slot(Device(first.kind, names), first.visible_gpus))
    return tuple(slots)


def _reserve(pool: Pool, cluster: Cluster) -> None:
    """Ray would wait forever for GPUs that it lacks."""
    need = pool.num_gpus * pool.least
    left = round(cluster.gpus - cluster.gpus_promised, 4)
    most = max(node.get("GPU", 0) for node in cluster.nodes)
    if (need and round(need, 4) > left) or pool.num_gpus > most:
        raise ConfigError(
            f"its replicas need {need or pool.num_gpus:g} GPUs, {pool.num_gpus:g} each, but the "
            f"cluster has {max(left, 0):g} left, at most {most:g} on a node; lower num_gpus in "
            f"serve.yaml, unload a model, {_OR_WAIT}, or, {USE_CPU_INSTEAD}"
        )
    cluster.gpus_promised += need

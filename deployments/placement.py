"""From `instance_group` and `serve.yaml` to replicas and GPUs. Pure, but for `Cluster.survey`."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from serve_app.backends import BACKENDS
from serve_app.backends.base import USE_CPU_INSTEAD, Device
from serve_app.repository.config import ConfigError, Group
from serve_app.repository.scan import ModelSource
from serve_app.settings import Settings

DEFAULT_GPU_FRACTION = 0.01
"""Small enough that Ray's accounting refuses no repository that Triton would fit on a GPU."""


@dataclass
class Cluster:
    nodes: list[dict[str, float]]
    """Each node's resources."""
    gpu_names: list[str]
    """On a cluster of one node, its GPUs as CUDA_VISIBLE_DEVICES names them. Otherwise empty."""
    taken: set[str] = dataclasses.field(default_factory=set)
    """Those of `gpu_names` that a model has to itself."""
    gpus_promised: float = 0

    @classmethod
    def survey(cls) -> "Cluster":
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count = int(nodes[0].get("GPU", 0)) if len(nodes) == 1 else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else [str(index) for index in range(count)]
        return cls(nodes, names[:count])

    @property
    def gpus(self) -> float:
        return sum(node.get("GPU", 0) for node in self.nodes)

    @property
    def shared_gpus(self) -> list[int]:
        return [index for index, name in enumerate(self.gpu_names) if name not in self.taken]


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
            uses_gpu = group.kind != Group.KIND_CPU and cluster.gpus > 0 and asked != 0
            instances.setdefault(uses_gpu, []).extend(_instances(group, source, cluster))
    if not instances:
        raise ConfigError("every instance group is passive", "passive")
    by_default = settings.model_defaults.ray_actor_options.num_gpus
    if asked and asked != by_default and True not in instances:
        source.warnings.append("num_gpus has no effect, since the model runs on the CPU")
    pools = [
        Pool(_slots(found, source), (asked or DEFAULT_GPU_FRACTION) if uses_gpu else 0)
        for uses_gpu, found in instances.items()
    ]
    for pool in pools:
        _reserve(pool, source, cluster)
    return pools


def _settle(group: Group, source: ModelSource, cluster: Cluster, settings: Settings) -> None:
    def fault(cause: str, *path: str) -> ConfigError:
        message = f"instance group {group.name!r} {cause}; {USE_CPU_INSTEAD}"
        return ConfigError(message, "instance_group", *path)

    asked = source.options.ray_actor_options.num_gpus
    pinned = _is_pinned(source, cluster)
    absent = [gpu for gpu in group.gpus if pinned and gpu not in cluster.shared_gpus]
    free = bool(cluster.shared_gpus) if pinned else cluster.gpus > 0
    if settings.force_cpu:
        group.kind = Group.KIND_CPU
    elif group.kind == Group.KIND_AUTO:
        on_gpu = bool(asked) or (cluster.gpus > 0 and asked is None and not absent)
        group.kind = Group.KIND_GPU if on_gpu else Group.KIND_CPU

    if group.kind != Group.KIND_GPU:
        del group.gpus[:]
    elif asked == 0:
        raise fault("is KIND_GPU, but num_gpus is 0", "KIND_GPU")
    elif not free:
        lack = "other models have every GPU to themselves" if pinned else "the cluster has no GPU"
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
        group.count = BACKENDS[source.config.backend].default_cpu_count if on_cpu else 1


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
    threaded = BACKENDS[source.config.backend].threaded and not stateful
    replicas: dict[object, list[_Instance]] = {}
    for number, instance in enumerate(instances):
        replicas.setdefault((instance.kind, instance.gpu) if threaded else number, []).append(
            instance
        )
    planned = list(replicas.values())
    slots = []
    for rank in range(source.options.num_replicas or len(planned)):
        lap, index = divmod(rank, len(planned))
        names = tuple(f"{each.name}_{lap}" if lap else each.name for each in planned[index])
        first = planned[index][0]
        slots.append(Slot(Device(first.kind, names), first.visible_gpus))
    return tuple(slots)


def _reserve(pool: Pool, source: ModelSource, cluster: Cluster) -> None:
    """Ray would wait forever for what it lacks, without a word."""
    need = pool.num_gpus * len(pool.slots) * len(source.versions)
    left = round(cluster.gpus - cluster.gpus_promised, 4)
    most = max(node.get("GPU", 0) for node in cluster.nodes)
    if round(need, 4) > left or pool.num_gpus > most:
        raise ConfigError(
            f"its replicas need {need:g} GPUs, {pool.num_gpus:g} each, but the cluster has "
            f"{left:g} left, at most {most:g} on a node; lower num_gpus in serve.yaml or, "
            f"{USE_CPU_INSTEAD}"
        )
    cluster.gpus_promised += need
    actor = source.options.ray_actor_options
    wanted = {"CPU": actor.num_cpus, "memory": actor.memory or 0, **(actor.resources or {})}
    for name, amount in wanted.items():
        have = sum(node.get(name, 0) for node in cluster.nodes)
        if (total := amount * len(pool.slots)) > have:
            source.warnings.append(f"waits for {total:g} of {name!r}; the cluster has {have:g}")

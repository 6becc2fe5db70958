"""From `instance_group` and `serve.yaml` to replicas and GPUs. It does no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from serve_app.backends import BACKENDS
from serve_app.backends.base import USE_CPU_INSTEAD, Device
from serve_app.config.model_config import ConfigError, Group, runs_on
from serve_app.config.serve_options import INGRESS_POOL, DeploymentOptions, PoolOptions
from serve_app.config.settings import Settings
from serve_app.repository.source import ModelSource

DEFAULT_GPU_FRACTION = 0.01
"""Small enough that Ray's accounting refuses no repository that Triton would fit on a GPU."""
_OR_WAIT = "set --wait-for-gpus true if GPUs will come"


@dataclass(frozen=True)
class ReplicaSpec:
    """What one replica runs."""

    device: Device
    visible_gpus: str | None = None
    """Its CUDA_VISIBLE_DEVICES, where Ray's choice will not do."""


@dataclass(frozen=True)
class DeploymentSpec:
    """One Serve deployment. Each replica claims one of `replica_specs` from the manager."""

    replica_specs: tuple[ReplicaSpec, ...]
    num_gpus: float
    min_replicas: int
    node: str
    """The node on which the replicas' `visible_gpus` hold; empty if there are several."""


@dataclass
class ClusterResources:
    nodes: list[dict[str, float]]
    """Each node's resources."""
    gpu_names: list[str]
    """On a cluster of one node, its GPUs as CUDA_VISIBLE_DEVICES names them. Otherwise empty."""
    taken: set[str] = field(default_factory=set)
    """Those of `gpu_names` that a model has to itself."""
    sharers: dict[str, set[str]] = field(default_factory=dict)
    """By GPU, the models and pools that have a share of it."""
    booked: set[str] = field(default_factory=set)
    """The GPUs on which Ray has booked those shares."""
    gpus_promised: float = 0
    expects_gpus: bool = False
    only_node: str = ""

    @property
    def gpus(self) -> float:
        return sum(node.get("GPU", 0) for node in self.nodes)

    @property
    def has_gpus(self) -> bool:
        return self.gpus > 0 or self.expects_gpus

    @property
    def shared_gpus(self) -> list[int]:
        return [index for index, name in enumerate(self.gpu_names) if name not in self.taken]

    @property
    def untaken_gpus(self) -> list[str]:
        return [name for name in self.gpu_names if name not in self.taken]

    @property
    def unused_gpus(self) -> list[str]:
        return [name for name in self.untaken_gpus if name not in self.sharers]

    def why_no_gpus(self, wanted: int) -> str:
        users = sorted({model for models in self.sharers.values() for model in models})
        shared = f"; the shared ones run {', '.join(users[:5])}" if users else ""
        return (
            f"it needs {wanted} GPUs to itself, but {len(self.unused_gpus)} are unused{shared}. "
            "Load it before the models that share GPUs, or confine those with `gpus` in their "
            "instance_group"
        )


class _Instance(NamedTuple):
    name: str
    kind: Any
    gpu: int
    visible_gpus: str | None
    is_automatic: bool


def _is_pinned(source: ModelSource, cluster: ClusterResources) -> bool:
    """Whether Manta chooses the model's GPUs, as Triton would, instead of Ray."""
    return bool(cluster.gpu_names) and not wants_whole_gpus(source)


def wants_whole_gpus(source: ModelSource) -> bool:
    return (source.options.ray_actor_options.num_gpus or 0) >= 1


def place(
    source: ModelSource, cluster: ClusterResources, settings: Settings
) -> list[DeploymentSpec]:
    """The deployments of each version. This completes the config's groups, and may add warnings."""
    asked = source.options.ray_actor_options.num_gpus
    instances: dict[bool, list[_Instance]] = {}
    for group in source.config.instance_group:
        is_automatic = group.kind == Group.KIND_AUTO and not asked
        _complete_group(group, source, cluster, settings)
        if not group.passive:
            uses_gpu = group.kind != Group.KIND_CPU and cluster.has_gpus and asked != 0
            made = _instances(group, source, cluster, is_automatic)
            instances.setdefault(uses_gpu, []).extend(made)
    if not instances:
        raise ConfigError("every instance group is passive", "passive")
    by_default = settings.model_defaults.ray_actor_options.num_gpus
    is_implied = (
        source.config.backend == "vllm" and not source.own_options.ray_actor_options.num_gpus
    )
    if asked and asked != by_default and not is_implied and True not in instances:
        source.warnings.append("num_gpus has no effect, since the model runs on the CPU")
    specs, scaling = [], source.options.autoscaling_config
    for uses_gpu, found in instances.items():
        replica_specs = _replica_specs(found, source)
        num_gpus = (asked or DEFAULT_GPU_FRACTION) if uses_gpu else 0.0
        min_replicas = scaling.min_replicas if scaling else len(replica_specs)
        specs.append(DeploymentSpec(replica_specs, num_gpus, min_replicas, cluster.only_node))
        if not cluster.expects_gpus:
            _reserve(specs[-1], cluster)
    return specs


def place_pool(options: PoolOptions, cluster: ClusterResources) -> DeploymentSpec:
    """A pool's deployment. Ray chooses its GPUs, and each model's config its instances."""
    scaling, num_gpus = options.autoscaling_config, options.ray_actor_options.num_gpus or 0
    most = scaling.max_replicas if scaling else options.num_replicas or 1
    replica = ReplicaSpec(Device("GPU" if num_gpus else "CPU", ()))
    least = scaling.min_replicas if scaling else most
    spec = DeploymentSpec((replica,) * most, num_gpus, least, cluster.only_node)
    if not cluster.expects_gpus:
        _reserve(spec, cluster, "pools")
    return spec


def place_ingress(settings: Settings, only_node: str) -> DeploymentSpec:
    """The ingress as a pool. The server's own application deploys it."""
    options, scaling = settings.for_pool(INGRESS_POOL), settings.ingress_options.autoscaling_config
    num_gpus, most = options.ray_actor_options.num_gpus or 0, options.num_replicas or 1
    replicas = (ReplicaSpec(Device("GPU" if num_gpus else "CPU", ())),) * most
    return DeploymentSpec(replicas, num_gpus, scaling.min_replicas if scaling else most, only_node)


def _complete_group(
    group: Group, source: ModelSource, cluster: ClusterResources, settings: Settings
) -> None:
    """Fill in an instance group's kind, GPUs and count. Raises ConfigError if it cannot run."""

    def group_error(cause: str, *path: str) -> ConfigError:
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
        raise group_error("is KIND_GPU, but num_gpus is 0", "KIND_GPU")
    elif not free:
        cause = f"the cluster has no GPU; {_OR_WAIT}"
        if pinned:
            cause = "other models have every GPU to themselves"
        raise group_error(f"needs a GPU, but {cause}", "KIND_GPU")
    elif absent:
        cause = f"asks for GPU {absent[0]}, but those on offer are {cluster.shared_gpus}"
        raise group_error(cause, "gpus")
    elif pinned and not group.gpus:
        group.gpus.extend(cluster.shared_gpus)
    elif not pinned and group.gpus:
        cause = f"Ray chooses the GPUs of instance group {group.name!r}"
        source.warnings.append(f"{cause}: only their number counts")
    if group.count < 1:
        on_cpu = group.kind == Group.KIND_CPU
        group.count = BACKENDS[runs_on(source.config)].default_cpu_count if on_cpu else 1


def _instances(
    group: Group, source: ModelSource, cluster: ClusterResources, is_automatic: bool
) -> Iterator[_Instance]:
    # Ray packs fractions onto its first GPU, and cannot be asked for a certain one.
    pinned = _is_pinned(source, cluster)
    kind = Group.Kind.Name(group.kind).removeprefix("KIND_")
    everything = ",".join(cluster.gpu_names[gpu] for gpu in cluster.shared_gpus)
    for index in range(group.count):
        for gpu in group.gpus or [0]:
            visible = None
            if pinned and kind != "CPU":
                visible = cluster.gpu_names[gpu] if kind == "GPU" else everything
            yield _Instance(f"{group.name}_{index}", kind, gpu, visible, is_automatic)


def _replica_specs(instances: list[_Instance], source: ModelSource) -> tuple[ReplicaSpec, ...]:
    """A replica for each instance or, where instances can be threads, for each device."""
    # A sequence's slot is in one instance, which may keep state of its own.
    stateful = source.config.HasField("sequence_batching")
    threaded = BACKENDS[runs_on(source.config)].threaded and not stateful
    replicas: dict[object, list[_Instance]] = {}
    for number, instance in enumerate(instances):
        key = (instance.kind, instance.gpu) if threaded else number
        replicas.setdefault(key, []).append(instance)
    planned = list(replicas.values())
    replica_specs = []
    scaling = source.options.autoscaling_config
    count = scaling.max_replicas if scaling else source.options.num_replicas or len(planned)
    for rank in range(count):
        lap, index = divmod(rank, len(planned))
        names = tuple(f"{each.name}_{lap}" if lap else each.name for each in planned[index])
        first = planned[index][0]
        device = Device(first.kind, names, all(each.is_automatic for each in planned[index]))
        replica_specs.append(ReplicaSpec(device, first.visible_gpus))
    return tuple(replica_specs)


def _reserve(spec: DeploymentSpec, cluster: ClusterResources, where: str = "serve.yaml") -> None:
    """Promise a deployment its GPUs, or refuse it: Ray would wait forever for ones it lacks."""
    need = spec.num_gpus * spec.min_replicas
    left = round(cluster.gpus - cluster.gpus_promised, 4)
    most = max(node.get("GPU", 0) for node in cluster.nodes)
    if (need and round(need, 4) > left) or spec.num_gpus > most:
        raise ConfigError(
            f"its replicas need {need or spec.num_gpus:g} GPUs, {spec.num_gpus:g} each, but the "
            f"cluster has {max(left, 0):g} left, at most {most:g} on a node; lower num_gpus in "
            f"{where}, unload a model, {_OR_WAIT}, or, {USE_CPU_INSTEAD}"
        )
    if spec.num_gpus >= 1 and cluster.gpu_names and len(cluster.unused_gpus) < need:
        raise ConfigError(cluster.why_no_gpus(int(need)))
    cluster.gpus_promised += need


def demand(options: DeploymentOptions, num_gpus: float) -> dict[str, float]:
    """The resources that one replica reserves, under Ray's names for them."""
    actor = options.ray_actor_options
    wanted = {"CPU": actor.num_cpus, "GPU": num_gpus, "memory": actor.memory or 0}
    if actor.accelerator_type:
        wanted[f"accelerator_type:{actor.accelerator_type}"] = 0.001
    return {name: n for name, n in (wanted | (actor.resources or {})).items() if n}


def describe_demand(wanted: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} of {name!r}" for name, amount in wanted.items())

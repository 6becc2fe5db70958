"""What a cluster has, and what a replica asks of it."""

from dataclasses import dataclass, field

from serve_app.repository.serve_options import ServeOptions


@dataclass
class Cluster:
    nodes: list[dict[str, float]]
    """Each node's resources."""
    gpu_names: list[str]
    """On a cluster of one node, its GPUs as CUDA_VISIBLE_DEVICES names them. Otherwise empty."""
    taken: set[str] = field(default_factory=set)
    """Those of `gpu_names` that a model has to itself."""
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


def demand(options: ServeOptions, num_gpus: float) -> dict[str, float]:
    """Of one replica, under Ray's names."""
    actor = options.ray_actor_options
    wanted = {"CPU": actor.num_cpus, "GPU": num_gpus, "memory": actor.memory or 0}
    if actor.accelerator_type:
        wanted[f"accelerator_type:{actor.accelerator_type}"] = 0.001
    return {name: n for name, n in (wanted | (actor.resources or {})).items() if n}


def describe_demand(wanted: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} of {name!r}" for name, amount in wanted.items())

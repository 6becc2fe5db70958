"""What the cluster has, and what it lacks for a replica. The calls to Ray block."""

import os
from dataclasses import dataclass, field

import ray

from serve_app.repository.serve_options import ServeOptions
from serve_app.settings import Settings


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

    @classmethod
    def survey(cls, settings: Settings) -> "Cluster":
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = [node["Resources"] for node in alive]
        if len(nodes) > 1 or settings.wait_for_gpus:
            return cls(nodes, [], expects_gpus=settings.wait_for_gpus)
        count = int(nodes[0].get("GPU", 0))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else [str(index) for index in range(count)]
        return cls(nodes, names[:count], only_node=alive[0]["NodeID"])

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


def lack(options: ServeOptions, num_gpus: float, slow: bool) -> str:
    """What a replica that has not begun to load is waiting for, as far as can be told.

    One that is starting already holds its resources, so their being taken tells only once it is
    `slow`.
    """
    wanted, actor = demand(options, num_gpus), options.ray_actor_options
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if not any(all(n["Resources"].get(k, 0) >= v for k, v in wanted.items()) for n in nodes):
        return f"a node with {describe_demand(wanted)}, which the cluster does not have"
    if not slow:
        return ""
    free = ray.available_resources()
    causes = []
    if taken := {name: n for name, n in wanted.items() if free.get(name, 0) < n}:
        causes.append(f"{describe_demand(taken)} to come free")
    elif wanted:
        causes.append(f"a node with {describe_demand(wanted)} free")
    if actor.label_selector:
        causes.append(f"a node with the labels {actor.label_selector}")
    if options.max_replicas_per_node:
        causes.append(f"a node with fewer than {options.max_replicas_per_node} of its replicas")
    if actor.runtime_env:
        causes.append("its environment to be installed")
    return ", or ".join(causes)

"""Asking Ray what the cluster has, and what it lacks. The calls block."""

import os

import ray

from serve_app.config.serve_options import DeploymentOptions
from serve_app.config.settings import Settings
from serve_app.control import placement


def cluster_resources(settings: Settings) -> placement.ClusterResources:
    alive = [node for node in ray.nodes() if node["Alive"]]
    nodes = [node["Resources"] for node in alive]
    if len(nodes) > 1 or settings.wait_for_gpus:
        return placement.ClusterResources(nodes, [], expects_gpus=settings.wait_for_gpus)
    count = int(nodes[0].get("GPU", 0))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    return placement.ClusterResources(nodes, names[:count], only_node=alive[0]["NodeID"])


def pending_reason(options: DeploymentOptions, num_gpus: float, slow: bool) -> str:
    """What a replica that has not begun to load is waiting for, as far as can be told.

    A replica that is starting already holds its resources, so a shortage of them is reported only
    once the start is `slow`.
    """
    wanted, actor = placement.demand(options, num_gpus), options.ray_actor_options
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if not any(all(n["Resources"].get(k, 0) >= v for k, v in wanted.items()) for n in nodes):
        return f"a node with {placement.describe_demand(wanted)}, which the cluster does not have"
    if not slow:
        return ""
    free = ray.available_resources()
    causes = []
    if taken := {name: n for name, n in wanted.items() if free.get(name, 0) < n}:
        causes.append(f"{placement.describe_demand(taken)} to come free")
    elif len(nodes) > 1 and wanted not in ({}, {"GPU": placement.DEFAULT_GPU_FRACTION}):
        causes.append(f"a node with {placement.describe_demand(wanted)} free")
    if actor.label_selector:
        causes.append(f"a node with the labels {actor.label_selector}")
    if options.max_replicas_per_node:
        causes.append(f"a node with fewer than {options.max_replicas_per_node} of its replicas")
    if actor.runtime_env:
        causes.append("its environment to be installed")
    return ", or ".join(causes)

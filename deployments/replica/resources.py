"""How many threads, and how much memory, a replica's models may use."""

import os

import ray
import threadpoolctl

from deployments.discovery.assignment import Assignment
from deployments.ray_compat import node_environment
from serve_app.config.serve_options import PoolOptions
from serve_app.telemetry.machine import usable_cpus


def share_cores(replicas: int) -> None:
    """Divide the node's cores between a model's replicas, unless the user has set the threads.

    Ray holds a replica that reserves no CPU to one thread, where Triton lets it use every core.
    """
    runtime_env = ray.get_runtime_context().runtime_env
    wanted = node_environment() | runtime_env.get("env_vars", {})
    if "OMP_NUM_THREADS" not in wanted:
        os.environ.pop("OMP_NUM_THREADS", None)
        threads = max(1, usable_cpus() // max(1, replicas))
        if replicas > 1:
            os.environ["OMP_NUM_THREADS"] = str(threads)
        if "OPENBLAS_NUM_THREADS" not in wanted:  # NumPy's has started already.
            threadpoolctl.threadpool_limits(threads, user_api="blas")


def memory_budget(assignment: Assignment) -> int | None:
    """A shared pool's: by default its `memory`, or else its share of half of Ray's on the node."""
    options, spec = assignment.options, assignment.spec
    if not isinstance(options, PoolOptions):
        return None
    if given := options.max_resident_bytes or options.ray_actor_options.memory:
        return int(given)
    node = ray.get_runtime_context().get_node_id()
    memory = next(each["Resources"]["memory"] for each in ray.nodes() if each["NodeID"] == node)
    return int(memory / 2 / min(len(spec.replica_specs), options.max_replicas_per_node or 4))

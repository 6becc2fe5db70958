"""How many threads a replica's runtimes may use."""

import os

import ray
import threadpoolctl

from deployments.ray_compat import node_environment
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

"""All that Manta takes from Ray's private, experimental or undocumented parts.

`test_ray_compat.py` fails when Ray changes any of it. The functions import Ray themselves, because
the `manta` command reads the variables below without it.
"""

import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

ON_HEAD_NODE = {"node:__internal_head__": 0.001}
"""The resources that place an actor on the head node."""

ONE_EVENT_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
"""For an ingress. Serve would run three loops, and a call through a handle would cross them all."""
FOR_THE_DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # Ray would fold lines that differ only in their numbers.
    "RAY_FLUSH_DRIVER_LOGS": "1",
    # Or a thread of Serve's that outlives the shutdown could start a second Ray.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
LESS_BOOKKEEPING = {
    # No record of each actor call, which only Ray's dashboard would show.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    # Ten times a second by default, for Serve's own metrics, which see none of the traffic.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    # A Ray of Manta's own has no dashboard, and no known port for its metrics.
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}
"""None of these delays healing or scaling, as a slower control loop in Serve would."""
_PRELOAD = "RAY_preload_python_modules"
FOR_A_LOCAL_CLUSTER = {
    **LESS_BOOKKEEPING,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: bind to loopback, on any system.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process would starve the server.
    # Or a second's worth of large tensors lingers in the store, and new ones take cold pages.
    "RAY_free_objects_batch_size": "1",
    # Or a model that prints would fill the disk. Each process keeps this much, and two older files.
    "RAY_ROTATION_MAX_BYTES": str(10 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "2",
    # Ray's log monitor closes the files of dead workers only when it has this many open.
    "RAY_LOG_MONITOR_MAX_OPEN_FILES": "32",
    # Ray starts some workers early. With this they do their importing while they wait.
    _PRELOAD: "deployments.serve_without_pandas,"
    "deployments.manager.deployment,deployments.replica.deployment",
}

_NAMESPACE = "manta"
# How a driver marks each line that it forwards from another process.
_FORWARDED = re.compile(
    r"(?:\x1b\[\d+m)*\((?P<source>[^()]*?)(?: pid=\d+)?(?:, ip=[^()]*)?\)(?:\x1b\[0m)? "
)


def this_actor() -> Any:
    """The Serve replica that is running this code, as a plain actor."""
    import ray

    return ray.get_runtime_context().current_actor


def replica_named(name: str) -> Any:
    """Look up a Serve replica as a plain actor. Blocks, and raises ValueError if it is gone."""
    import ray

    return ray.get_actor(name, namespace="serve")


def call_in(actor: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Run `function(actor_instance, *args)` on the actor's main loop. Gives an awaitable."""
    return actor.__ray_call__.remote(function, *args)


def node_environment() -> dict[str, str]:
    """The variables of a worker's node, before Ray added its own. The parent is the raylet."""
    raylet = psutil.Process().parent()
    return raylet.environ() if raylet else {}


def session_folder(context: Any) -> Path:
    """Where a Ray that `ray.init` has started, giving `context`, keeps its logs and sockets."""
    return Path(context.address_info["session_dir"])


def begin_deploying(
    app: str, application: Any, wait_for_deployments: bool = False, can_resize: bool = False
) -> None:
    """Deploy an application with no route, and do not wait for it to run."""
    from ray import serve

    serve.run_many(
        [serve.RunTarget(application, app, route_prefix=None, external_scaler_enabled=can_resize)],
        wait_for_ingress_deployment_creation=wait_for_deployments,
        wait_for_applications_running=False,
    )


def set_replicas(app: str, deployment: str, count: int) -> None:
    """What Serve's REST API for external scalers does. That needs Ray's dashboard, and this not."""
    import ray
    from ray.serve._private.common import DeploymentID
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    ray.get(
        client._controller.update_deployment_replicas.remote(DeploymentID(deployment, app), count)
    )


def run_at_worker_start(function: Callable[[], None]) -> dict[str, str]:
    """Variables for a `runtime_env` whose workers call `function` on their main thread.

    Serve runs none of a replica's code there. A Ray of Manta's own gets no variables, since they
    would cost it its early workers. Those import the replica's module on their main thread.
    """
    if os.environ.get(_PRELOAD) == FOR_A_LOCAL_CLUSTER[_PRELOAD]:
        return {}
    return {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{function.__module__}.{function.__name__}"}


def is_importing_for_a_worker() -> bool:
    """Whether this is the main thread of a Ray worker."""
    is_worker = sys.argv[0].endswith("default_worker.py")
    return is_worker and threading.current_thread() is threading.main_thread()


def begin_deleting(app: str) -> None:
    from ray import serve

    serve.delete(app, _blocking=False)


def deploy_failure(status: Any) -> str:
    """Serve's words for why an application failed to deploy, which end in the cause; or nothing."""
    if status.status != "DEPLOY_FAILED":
        return ""
    text = "\n".join(deployment.message for deployment in status.deployments.values())
    return text.strip() or str(status.message)


def is_runtime_env_failure(failure: str) -> bool:
    return "Failed to set up runtime environment" in failure


def _kv() -> Any:
    """The cluster's key-value store, which outlives any replica."""
    from ray.experimental import internal_kv

    return internal_kv


def kv_get(key: str) -> bytes | None:
    value: bytes | None = _kv()._internal_kv_get(key, namespace=_NAMESPACE)
    return value


def kv_put(key: str, value: bytes) -> None:
    _kv()._internal_kv_put(key, value, namespace=_NAMESPACE)


def kv_delete_prefix(prefix: str) -> None:
    _kv()._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)


def split_forwarded(line: str) -> tuple[str, str, str] | None:
    """A forwarded line's application, deployment and text. Ray's own processes have neither."""
    found = _FORWARDED.match(line)
    if found is None:
        return None
    kind, *names = found["source"].split(":")
    app, deployment = names if kind == "ServeReplica" and len(names) == 2 else ("", "")
    return app, deployment, line[found.end() :]

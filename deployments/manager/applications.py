"""The Serve applications of pools: their names, and starting, waking and deleting them."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview, ServeStatus

from deployments import autoscaling, ray_compat
from deployments.discovery.assignment import ENVIRONMENT_VARIABLE, Assignment
from serve_app.config.settings import Settings
from serve_app.core.log import logger
from serve_app.core.model_process import allow_signal_handlers
from serve_app.core.tasks import spawn
from serve_app.repository.environments.entering import LIBRARIES
from serve_app.repository.environments.packed import Packed
from serve_app.repository.environments.pip_output import cause_in
from serve_app.repository.source import ModelSource

_FOR_SERVE = {
    "ray_actor_options",
    "max_replicas_per_node",
    "health_check_period_s",
    "health_check_timeout_s",
    "graceful_shutdown_timeout_s",
}
_GRAPHS = {"onnxruntime", "openvino", "tensorflow", "tensorrt"}
"""The backends that run none of the user's Python."""
_SCALE_DOWN_DRAIN_S = 600
_STATUS_AGE_S = 0.2


def common_options(settings: Settings) -> dict[str, Any]:
    """The deployment options that all of Manta's replicas share."""
    return {
        "health_check_period_s": 1,
        # Replicas drain their own links when they stop. Serve's wait would only delay that.
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": settings.exit_timeout_secs + 5,
        "max_constructor_retry_count": 1,
        "logging_config": {
            "enable_access_log": False,
            "log_level": "INFO" if settings.log_verbose else "CRITICAL",
        },
    }


def name_prefix(server: str) -> str:
    """How the names of all of a server's model applications start."""
    return f"{server}~"


def name(server: str, model: str, version: int, unique: str) -> str:
    """The name of a model's application. It must be new, or Serve would revive the old one."""
    label = re.sub(r"[^A-Za-z0-9_.-]", "_", model)[:60]  # Serve puts names into paths.
    return f"{name_prefix(server)}{label}~{version}~{unique}"


def _deployment_of(app: str) -> str:
    return app.split("~")[-3]


def running_replicas(status: ApplicationStatusOverview) -> int:
    counts = (each.replica_states.items() for each in status.deployments.values())
    return sum(count for pairs in counts for state, count in pairs if state == "RUNNING")


def _options(assignment: Assignment, source: ModelSource | None) -> dict[str, Any]:
    """The options of a pool's deployment. `source` is its one model's, unless it is shared."""
    options, scaling = common_options(assignment.settings), assignment.options.autoscaling_config
    if scaling is None:
        options["num_replicas"] = len(assignment.spec.replica_specs)
    else:
        options["autoscaling_config"] = autoscaling.for_serve(scaling)
        options["graceful_shutdown_timeout_s"] += _SCALE_DOWN_DRAIN_S
    options |= assignment.options.model_dump(exclude_none=True, include=_FOR_SERVE)
    actor = options["ray_actor_options"]
    actor["num_gpus"] = assignment.spec.num_gpus
    # Serve would give a model with a runtime_env none of the application's.
    inherited, own = dict(ray.get_runtime_context().runtime_env), actor.get("runtime_env", {})
    variables = inherited.get("env_vars", {}) | (own.get("env_vars") or {})
    if source is None or source.config.backend not in _GRAPHS:
        variables = ray_compat.run_at_worker_start(allow_signal_handlers) | variables
    actor["runtime_env"] = inherited | own | {"env_vars": variables}
    if source is not None and (environment := source.environment):
        folder = assignment.settings.model_cache / "environments" / environment.name
        variables[ENVIRONMENT_VARIABLE] = str(folder)
        _prepend_path(variables, "PYTHONPATH", folder)
        if isinstance(environment, Packed):
            _prepend_path(variables, "LD_LIBRARY_PATH", folder / LIBRARIES)
        # Each replica may have to start a second time.
        replicas = scaling.first_replicas if scaling else options["num_replicas"]
        options["max_constructor_retry_count"] += replicas
    return options


def _prepend_path(variables: dict[str, str], name: str, folder: Path) -> None:
    rest = variables.get(name)
    if not rest and os.environ.get(name):
        rest = f"${{{name}}}"  # Ray fills in the node's value.
    # An empty entry would stand for the working directory.
    variables[name] = f"{folder}{os.pathsep}{rest}" if rest else str(folder)


class ServeClient:
    """Makes Serve's calls on one thread, since they block and are not safe side by side."""

    def __init__(self, replica_class: type) -> None:
        self._replica_class = replica_class
        self._thread = ThreadPoolExecutor(1)
        self._statuses: asyncio.Future[ServeStatus] | None = None
        self._read_at = 0.0
        self._handles: dict[str, DeploymentHandle[Any]] = {}
        self._waking: dict[str, asyncio.Task[None]] = {}

    def _call(self, function: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *args))

    async def start(self, app: str, assignment: Assignment, source: ModelSource | None) -> None:
        """Deploy a pool's application, without waiting for it to run."""

        def deploy() -> None:
            model = _deployment_of(app)
            deployment = serve.deployment(
                self._replica_class, name=model, **_options(assignment, source)
            )
            is_fixed = assignment.options.autoscaling_config is None
            ray_compat.begin_deploying(app, deployment.bind(assignment), can_resize=is_fixed)

        await self._call(deploy)

    async def set_replicas(self, app: str, count: int) -> None:
        """Add or remove replicas, and leave the others running. This does not wait for them."""
        await self._call(ray_compat.set_replicas, app, _deployment_of(app), count)

    async def delete(self, app: str) -> None:
        """Delete an application, without waiting for it to be gone."""
        self._handles.pop(app, None)
        if app in self._waking:
            self._waking[app].cancel()
        await self._call(ray_compat.begin_deleting, app)

    async def statuses(self) -> dict[str, ApplicationStatusOverview]:
        """Each application's status. Callers share a recent answer, since it is costly."""

        def read() -> Any:
            status = serve.status()
            self._read_at = time.monotonic()
            return status

        old = time.monotonic() - self._read_at > _STATUS_AGE_S
        if self._statuses is None or (self._statuses.done() and old):
            self._statuses = self._call(read)
        return (await asyncio.shield(self._statuses)).applications

    async def failure_of(self, apps: Iterable[str]) -> str:
        """Why one of these applications failed, where no replica lived to report it."""
        statuses = await self.statuses()
        for app in statuses.keys() & apps:
            failure = ray_compat.deploy_failure(statuses[app])
            if ray_compat.is_runtime_env_failure(failure):
                return f"Ray could not set up its runtime_env: {cause_in(failure)}"
            if failure:
                return f"its replica could not start: {failure.splitlines()[-1]}"
        return ""

    def wake(self, apps: Iterable[str]) -> None:
        """Scale up from zero, which Serve does only for a call that waits on a handle."""
        for app in apps:
            if app not in self._waking:
                self._waking[app] = spawn(self._wake(app))

    async def _wake(self, app: str) -> None:
        try:
            if app not in self._handles:
                self._handles[app] = await self._call(serve.get_app_handle, app)
            await self._handles[app].wake.remote()
        except Exception as error:
            logger.debug("the call that wakes %s failed: %s", app, error)
        finally:
            del self._waking[app]

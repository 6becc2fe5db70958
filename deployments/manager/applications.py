"""The Serve applications of models: their names, and starting, waking and deleting them."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview

from deployments import autoscaling, ray_compat
from deployments.discovery.assignment import ENVIRONMENT_VARIABLE, Assignment
from serve_app.config.settings import Settings
from serve_app.core.log import logger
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
    """To use a name again would restart or revive what had it."""
    label = re.sub(r"[^A-Za-z0-9_.-]", "_", model)[:60]  # Serve puts names into paths.
    return f"{name_prefix(server)}{label}~{version}~{unique}"


def running_replicas(status: ApplicationStatusOverview) -> int:
    counts = (each.replica_states.items() for each in status.deployments.values())
    return sum(count for pairs in counts for state, count in pairs if state == "RUNNING")


def _deployment_of(app: str) -> str:
    return app.split("~")[-3]


def _bind(replica_class: type, app: str, assignment: Assignment) -> serve.Application:
    given, options = assignment.source.options, common_options(assignment.settings)
    if given.autoscaling_config is None:
        options["num_replicas"] = len(assignment.spec.replica_specs)
    else:
        options["autoscaling_config"] = autoscaling.for_serve(given.autoscaling_config)
        options["graceful_shutdown_timeout_s"] += _SCALE_DOWN_DRAIN_S
    options |= given.model_dump(exclude_none=True, include=_FOR_SERVE)
    options["ray_actor_options"]["num_gpus"] = assignment.spec.num_gpus
    actor = options["ray_actor_options"]
    actor["runtime_env"] = _over_the_servers(actor.get("runtime_env", {}))
    _add_environment(options, assignment.source, assignment.settings)
    return serve.deployment(replica_class, name=_deployment_of(app), **options).bind(assignment)


def _add_environment(options: dict[str, Any], source: ModelSource, settings: Settings) -> None:
    """To the options of a model's deployment."""
    if source.environment is None:
        return
    home = settings.model_cache / "environments" / source.environment.name
    runtime_env = options["ray_actor_options"].setdefault("runtime_env", {})
    variables = runtime_env["env_vars"] = (runtime_env.get("env_vars") or {}) | {
        ENVIRONMENT_VARIABLE: str(home)
    }
    given = ray.get_runtime_context().runtime_env.get("env_vars", {}) | variables
    paths = {"PYTHONPATH": home}
    if isinstance(source.environment, Packed):
        paths["LD_LIBRARY_PATH"] = home / LIBRARIES
    for name, path in paths.items():
        # Ray fills in the node's value. An empty one would stand for the working directory.
        rest = given.get(name) or (os.environ.get(name) and f"${{{name}}}")
        variables[name] = os.pathsep.join(filter(None, (str(path), rest)))
    # Each replica may have to start a second time.
    scaling = source.options.autoscaling_config
    replicas = scaling.first_replicas if scaling else options["num_replicas"]
    options["max_constructor_retry_count"] += replicas


def _over_the_servers(own: dict[str, Any]) -> dict[str, Any]:
    """Serve would give a model with a runtime_env none of the application's variables."""
    servers = dict(ray.get_runtime_context().runtime_env)
    variables = servers.get("env_vars", {}) | (own.get("env_vars") or {})
    return servers | own | {"env_vars": variables}


class ServeClient:
    """Serve's calls block, and are not safe side by side. One thread also keeps their order."""

    def __init__(self, replica_class: type) -> None:
        self._replica_class = replica_class
        self._thread = ThreadPoolExecutor(1)
        self._statuses: asyncio.Future[Any] | None = None
        self._asked = 0.0
        self._handles: dict[str, DeploymentHandle[Any]] = {}
        self._waking: dict[str, asyncio.Task[None]] = {}

    def _call(self, function: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *args))

    async def start(self, app: str, assignment: Assignment) -> None:
        """This does not wait for it to run."""

        def deploy() -> None:
            serve.run_many(
                [
                    serve.RunTarget(
                        _bind(self._replica_class, app, assignment), app, route_prefix=None
                    )
                ],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )

        await self._call(deploy)

    async def delete(self, app: str) -> None:
        """This does not wait for it to be gone."""
        self._handles.pop(app, None)
        if app in self._waking:
            self._waking[app].cancel()
        await self._call(ray_compat.begin_deleting, app)

    async def statuses(self) -> dict[str, ApplicationStatusOverview]:
        """All who ask at about one time share the answer, which costs more with each model."""
        old = time.monotonic() - self._asked > _STATUS_AGE_S
        if self._statuses is None or (self._statuses.done() and old):
            self._statuses = self._call(serve.status)
            self._statuses.add_done_callback(lambda _: setattr(self, "_asked", time.monotonic()))
        return dict((await asyncio.shield(self._statuses)).applications)

    async def failure_of(self, apps: Iterable[str]) -> str:
        """One that no replica lived to report."""
        statuses = await self.statuses()
        for status in (statuses[app] for app in apps if app in statuses):
            if status.status == "DEPLOY_FAILED":
                said = " ".join(each.message for each in status.deployments.values()).strip()
                if "Failed to set up runtime environment" in said:
                    return f"Ray could not set up its runtime_env: {cause_in(said)}"
                return "its replica could not start: " + (said or status.message).splitlines()[-1]
        return ""

    def wake(self, apps: Iterable[str]) -> None:
        """A call that waits on a handle is what makes Serve scale up from zero."""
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

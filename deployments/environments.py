"""Starting a replica in its model's environment, through the `env_vars` of a `runtime_env`.

Ray's `pip` field would copy the server's whole venv for each environment, and could not reach the
wheels in a remote model's folder.
"""

import asyncio
import os
from pathlib import Path
from typing import Any

import ray

from deployments.dialogue import ManagerSide
from deployments.membership import Membership
from serve_app.environments.building import provide
from serve_app.environments.entering import LIBRARIES, enter
from serve_app.environments.packed import Packed
from serve_app.log import logger
from serve_app.repository.source import ModelSource
from serve_app.runtime_folder import runtime_folder
from serve_app.settings import Settings

_HOME = "MANTA_ENVIRONMENT"


def add_environment(options: dict[str, Any], source: ModelSource, settings: Settings) -> None:
    """To the options of a model's deployment."""
    if source.environment is None:
        return
    home = _cache(settings) / "environments" / source.environment.name
    runtime_env = options["ray_actor_options"].setdefault("runtime_env", {})
    variables = runtime_env["env_vars"] = (runtime_env.get("env_vars") or {}) | {_HOME: str(home)}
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


async def enter_environment(
    source: ModelSource, version: int, settings: Settings, membership: Membership
) -> None:
    """In a replica. It ends the process if that began too early, and Serve starts another."""
    if source.environment is None:
        return
    home, cache = Path(os.environ[_HOME]), _cache(settings)

    def model() -> Path:
        return source.folder.localize(cache, version)

    await asyncio.to_thread(provide, source.environment, home, model, "deployments.model")
    if not enter(source.environment, home):
        logger.info("starting again, to import the environment's packages and not the server's")
        await membership.ask(ManagerSide.restarting)
        os._exit(0)


def _cache(settings: Settings) -> Path:
    return settings.model_cache_directory or runtime_folder() / "models"

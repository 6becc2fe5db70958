"""Starting a replica in its model's environment, through the `env_vars` of a `runtime_env`.

Ray's `pip` field would copy the server's whole venv for each environment, and could not reach the
wheels in a remote model's folder.
"""

import asyncio
import os
from pathlib import Path

from deployments.discovery.assignment import ENVIRONMENT_VARIABLE
from deployments.discovery.control_protocol import ManagerApi
from deployments.discovery.manager_client import ManagerClient
from serve_app.config.settings import Settings
from serve_app.core.log import logger
from serve_app.repository.environments.building import provide
from serve_app.repository.environments.entering import enter
from serve_app.repository.source import ModelSource


async def enter_environment(
    source: ModelSource, version: int, settings: Settings, manager: ManagerClient
) -> None:
    """Make the environment and enter it. A process that began before it existed may exit."""
    if source.environment is None:
        return
    home, cache = Path(os.environ[ENVIRONMENT_VARIABLE]), settings.model_cache

    def model() -> Path:
        return source.folder.localize(cache, version)

    await asyncio.to_thread(
        provide, source.environment, home, model, "deployments.replica.deployment"
    )
    if not enter(source.environment, home):
        logger.info("starting again, to import the environment's packages and not the server's")
        await manager.call(ManagerApi.restarting)
        os._exit(0)

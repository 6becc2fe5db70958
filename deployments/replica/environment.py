"""Entering the Python environment of a model that has its replicas to itself."""

import asyncio
import os
from functools import partial
from pathlib import Path

from deployments.discovery.assignment import ENVIRONMENT_VARIABLE
from serve_app.config.settings import Settings
from serve_app.repository.environments.building import provide
from serve_app.repository.environments.entering import enter
from serve_app.repository.source import ModelSource


async def enter_environment(source: ModelSource, version: int, settings: Settings) -> bool:
    """Make the environment and enter it. Gives False if this process is older, and must exit.

    It comes through the `env_vars` of a `runtime_env`. Ray's `pip` field would copy the
    server's whole venv each time, and could not reach the wheels in a remote model's folder.
    """
    if source.environment is None:
        return True
    folder = Path(os.environ[ENVIRONMENT_VARIABLE])
    fetch = partial(source.files.localize, settings.model_cache, version)
    await asyncio.to_thread(
        provide, source.environment, folder, fetch, "deployments.replica.replica_server"
    )
    return enter(source.environment, folder)

"""The Serve applications of models: their names, and starting and deleting them.

Serve's calls block, so each runs on a thread.
"""

import asyncio
import hashlib
import re
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve
from ray.serve.schema import ApplicationStatusOverview

from deployments.model import Assignment, ModelReplica
from serve_app.settings import Settings

# What a replica reads of the settings. A change to any other leaves the models running.
_REPLICA_SETTINGS = {
    "backend_config",
    "disable_auto_complete_config",
    "exit_timeout_secs",
    "local_link",
    "log_error",
    "log_info",
    "log_verbose",
    "log_warning",
}


def common_options(settings: Settings) -> dict[str, Any]:
    """The deployment options that all of Manta's replicas share."""
    return {
        "ray_actor_options": {"num_cpus": 0},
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


def family(server: str) -> str:
    """How the names of all of a server's model applications start."""
    return f"{server}~"


def _label(assignment: Assignment) -> str:
    """Serve puts names into paths, and splits them at some characters."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", assignment.source.config.name)[:60]


def stem(assignment: Assignment) -> str:
    """The start of an application's name, which is the same for the same assignment."""
    source = assignment.source
    facts = (
        source.directory,
        source.config.SerializeToString(deterministic=True),
        source.options,
        assignment.pool,
        assignment.settings.model_dump_json(include=_REPLICA_SETTINGS),
    )
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
    return f"{family(assignment.server)}{_label(assignment)}~{assignment.version}~{digest}"


def fresh_name(assignment: Assignment) -> str:
    """A name never used before: reusing one would restart or revive what had it."""
    return f"{stem(assignment)}~{uuid.uuid4().hex[:4]}"


def _bind(assignment: Assignment) -> serve.Application:
    options = common_options(assignment.settings) | assignment.source.options.for_serve()
    options["num_replicas"] = len(assignment.pool.slots)
    options["ray_actor_options"]["num_gpus"] = assignment.pool.num_gpus
    deployment = serve.deployment(ModelReplica, name=_label(assignment), **options)
    return deployment.bind(assignment)


async def start(name: str, assignment: Assignment) -> None:
    """Hand an application to Serve, without waiting for it to run."""
    await asyncio.to_thread(
        lambda: serve.run_many(
            [serve.RunTarget(_bind(assignment), name, route_prefix=None)],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
    )


async def statuses() -> dict[str, ApplicationStatusOverview]:
    return (await asyncio.to_thread(serve.status)).applications


async def delete(names: Iterable[str]) -> None:
    threads = ThreadPoolExecutor(32)  # Each call sleeps until its application is gone.
    try:
        await asyncio.gather(*(asyncio.wrap_future(threads.submit(serve.delete, n)) for n in names))
    finally:
        threads.shutdown(wait=False)

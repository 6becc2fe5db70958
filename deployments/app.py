"""The Serve application: an ingress and a manager. The manager adds the models."""

import uuid
from typing import Any

from pydantic import ValidationError
from ray import serve

from deployments.applications import common_options
from deployments.ingress import Ingress
from deployments.manager import Manager
from serve_app.settings import Settings
from serve_app.strict import explain

# By default Serve runs three event loops in a replica. grpc.aio wakes every loop that uses it for
# each of its events, and the three threads then take turns at the GIL.
_ONE_EVENT_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}


def build_app(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config. `args` are the settings."""
    try:
        settings = Settings.model_validate(args)
    except ValidationError as error:
        raise ValueError(f"the application's args are wrong: {explain(error)}") from None
    return application(settings, quiet=False)


def application(settings: Settings, quiet: bool) -> serve.Application:
    """Internal. With `quiet`, whoever deploys it reports the start-up."""
    common = common_options(settings)
    manager = serve.deployment(Manager, name="manager", **common).options(
        max_ongoing_requests=10_000,  # Every ingress has a call waiting here.
        # It stops last: after the ingress has drained, and then the models.
        graceful_shutdown_timeout_s=2 * common["graceful_shutdown_timeout_s"],
    )
    ingress = serve.deployment(Ingress, name="ingress", **common).options(
        num_replicas=settings.ingress_replicas,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": _ONE_EVENT_LOOP}},
        max_surge_percent=100,  # On an update, the new replicas listen before the old ones stop.
    )
    return ingress.bind(settings, manager.bind(settings, uuid.uuid4().hex, quiet), quiet)

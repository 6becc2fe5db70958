"""Wires the three kinds of deployment into a Serve application. The manager adds the models."""

import uuid
from typing import Any

from ray import serve

from deployments import autoscaling
from deployments.ingress.deployment import SUCCESSORS_S, Ingress
from deployments.manager.applications import common_options
from deployments.manager.deployment import Manager
from deployments.ray_compat import ON_HEAD_NODE, ONE_EVENT_LOOP, run_at_worker_start
from deployments.replica.deployment import ModelReplica
from serve_app.config.settings import Settings
from serve_app.core.model_process import allow_signal_handlers


def application(settings: Settings, quiet: bool) -> serve.Application:
    """An ingress and a manager. With `quiet`, whoever deploys them reports the start-up."""
    common = common_options(settings)
    drain_s = common["graceful_shutdown_timeout_s"] + settings.ingress_drain_secs + SUCCESSORS_S
    manager = serve.deployment(Manager, name="manager", **common).options(
        # The one node that a cluster never scales away.
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD_NODE},
        # It stops last: after the ingress has drained, and then the models.
        graceful_shutdown_timeout_s=drain_s + common["graceful_shutdown_timeout_s"],
    )
    ingress = serve.deployment(Ingress, name="ingress", **common).options(
        graceful_shutdown_timeout_s=drain_s,
        # One ingress may fail on purpose, to report an outage that the manager is waiting out.
        # Another may be killed by a model as it loads, which is then set aside.
        max_constructor_retry_count=3,
        **_ingress_options(settings),
    )
    bound_manager = manager.bind(settings, uuid.uuid4().hex, quiet, ModelReplica)
    return ingress.bind(settings, quiet, bound_manager)


def _ingress_options(settings: Settings) -> dict[str, Any]:
    scaling = settings.ingress_options.autoscaling_config
    actor = settings.ingress_options.ray_actor_options.model_dump(exclude_none=True)
    runtime_env = actor.setdefault("runtime_env", {})
    variables = ONE_EVENT_LOOP | run_at_worker_start(allow_signal_handlers)
    runtime_env["env_vars"] = variables | runtime_env.get("env_vars", {})
    placed = actor.keys() & {"resources", "label_selector", "accelerator_type"}
    if not (placed or scaling or settings.ingress_replicas > 1 or actor["num_cpus"]):
        actor["resources"] = ON_HEAD_NODE  # Or its address could change with each update.
    count: dict[str, Any] = {"num_replicas": settings.ingress_replicas}
    if scaling:
        count = {"autoscaling_config": autoscaling.for_serve(scaling)}
    return count | {
        "ray_actor_options": actor,
        "max_ongoing_requests": 100_000,  # Those from Serve's proxy. Models' queues shed load.
        "max_surge_percent": 100,  # On an update, the new replicas listen before the old ones stop.
    }

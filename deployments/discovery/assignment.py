"""What the manager tells a pool's replicas as it deploys them. Their models follow later."""

from dataclasses import dataclass

from serve_app.config.serve_options import DeploymentOptions
from serve_app.config.settings import Settings
from serve_app.control.placement import DeploymentSpec

ENVIRONMENT_VARIABLE = "MANTA_ENVIRONMENT"
"""Gives a replica the folder of its model's own Python environment."""


@dataclass(frozen=True)
class Assignment:
    name: str
    options: DeploymentOptions
    """A shared pool's `PoolOptions`, or the `ServeOptions` of the one model."""
    spec: DeploymentSpec
    settings: Settings
    server: str
    """The Serve application of the manager."""

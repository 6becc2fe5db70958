"""What the manager tells replicas to run, when it deploys them."""

from dataclasses import dataclass

from serve_app.config.serve_options import DeploymentOptions, PoolOptions
from serve_app.config.settings import Settings
from serve_app.control.placement import DeploymentSpec
from serve_app.repository.source import ModelSource

ENVIRONMENT_VARIABLE = "MANTA_ENVIRONMENT"
"""Gives a replica the folder of its model's own Python environment."""


@dataclass(frozen=True)
class Assignment:
    source: ModelSource
    version: int
    spec: DeploymentSpec
    settings: Settings
    server: str
    """The Serve application of the manager."""

    @property
    def options(self) -> DeploymentOptions:
        return self.source.options


@dataclass(frozen=True)
class PoolAssignment:
    """The models follow once the replica has joined the manager."""

    name: str
    options: PoolOptions
    spec: DeploymentSpec
    settings: Settings
    server: str

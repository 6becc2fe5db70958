"""What the manager and the other processes say to one another over their lines."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from deployments.links.replica_set import Replica, ReplicaSetInfo
from serve_app.config.live_settings import LiveSettings
from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.routing.management import ModelControl, Monitoring
from serve_app.routing.routes import Routes
from serve_app.telemetry.counts import MetricsReport, ModelKey
from serve_app.telemetry.machine import NodeMetrics


@dataclass(frozen=True)
class Member:
    """A process as it describes itself. It does so again to each new manager."""

    id: str
    app: str
    rank: int
    host: str
    """Its node's address."""
    gpus: list[str] = field(default_factory=list)
    """Those that Ray gave it."""
    subscribed: bool = False
    """Whether it wants the news."""
    config: ModelConfig | None = None
    """Once a replica has loaded its model, as the backend completed it."""
    replica: Replica | None = None
    """While it takes requests."""
    key: ModelKey | None = None
    accepts: bool = False
    """Whether it is an ingress whose ports are open."""


@dataclass(frozen=True)
class RoutingSnapshot:
    routes: Routes
    replica_sets: dict[str, ReplicaSetInfo]
    """For each run."""
    ingresses: int
    started_with: Settings | None
    """Once the start-up is over, the settings that it followed."""
    fatal: str
    """Why the server must not start, if it must not."""


class ManagerApi(ModelControl, Monitoring, Protocol):
    async def report(self, report: MetricsReport) -> None: ...

    async def update(self, member: Member) -> None:
        """Returns when every caller knows."""

    async def load_failed(self, reason: str) -> None: ...

    async def restarting(self) -> None:
        """The replica is about to exit, and its load has not failed."""

    async def pause_before_loading(self) -> float:
        """The seconds that a new replica must wait, because those before it kept dying."""

    async def has_served(self) -> bool:
        """Whether the replica's run had finished loading before it came."""

    async def wake(self, load_id: str) -> None:
        """Waits until the run has a replica. Raises RequestError if it gets none."""

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]: ...


class MemberApi(Protocol):
    async def apply_snapshot(self, snapshot: RoutingSnapshot) -> None: ...

    async def apply_settings(self, live: LiveSettings) -> None:
        """Take up the settings that need no restart."""

    async def flush(self) -> None:
        """Report now."""

    async def machine(self) -> NodeMetrics: ...

    async def settled(self) -> None:
        """Waits until nothing here can send a request by routes that were replaced."""


class ReplicaApi(MemberApi, Protocol):
    async def sequences_ended(self) -> None: ...

    async def callers_gone(self) -> None: ...

    async def abandon_load(self) -> None: ...


class StartUpProgress(NamedTuple):
    lines: list[tuple[int, str]]
    """Each with its logging level."""
    finished: bool
    fatal: str

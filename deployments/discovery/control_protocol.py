"""The remote calls between the manager and its members, which are ingresses and replicas."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from serve_app.backends.base import Device
from serve_app.config.live_settings import LiveSettings
from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.control.pools.registration import Registration
from serve_app.links.connection import Replica
from serve_app.links.replica_set import RoutingPolicy
from serve_app.routing.management import ModelControl, Monitoring
from serve_app.routing.routes import Route, RouteChanges
from serve_app.telemetry.counts import MetricsReport, ModelKey
from serve_app.telemetry.machine import NodeMetrics
from serve_app.telemetry.trace_file import Record


@dataclass(frozen=True)
class ReplicaClaim:
    index: int
    """Its place in its deployment's `replica_specs`."""
    gpus: tuple[str, ...]
    """The GPUs that it runs on, as CUDA_VISIBLE_DEVICES names them."""
    device: Device
    replicas_on_node: int
    """How many of its deployment's replicas share its cores, as far as is known."""


@dataclass(frozen=True)
class Member:
    """An ingress or a replica, as it describes itself to each manager that it joins."""

    id: str
    app: str
    rank: int
    host: str
    """Its node's address."""
    node: str
    """Ray's id for its node."""
    pid: int
    gpus: list[str] = field(default_factory=list)
    """The GPUs that Ray gave it."""
    claim: ReplicaClaim | None = None
    subscribed: bool = False
    """Whether it wants the routes."""
    has_loaded: bool = False
    """Whether it is a replica that has taken requests, though it may be stopping now."""
    replica: Replica | None = None
    """How to reach it, while it takes requests."""
    execution_record: str = ""
    """In a shared pool, the file that says which models it is running."""
    accepts: bool = False
    """Whether it is an ingress whose ports are open."""


class ReplicaSetInfo(NamedTuple):
    """What the manager tells callers of one loaded version."""

    policy: RoutingPolicy
    pool: str
    """The id of the pool whose replicas run it."""
    is_shared: bool
    """Whether other models are in that pool too."""
    on_demand: bool


class WholeEnsemble(NamedTuple):
    """What a caller sends a pool's replica, which is to run an ensemble for it.

    So the two cannot disagree about the steps while new routes are on their way.
    """

    route: Route
    behind: list[Route]


class Activity(NamedTuple):
    """What a model is doing in one replica, from which the manager tells whether it is stuck."""

    running_s: float = 0
    """The age of its oldest execution."""
    abandoned: bool = False
    """Whether all the clients of that execution have left."""
    waits_for_others: bool = False
    """Whether it waits for another model, or sends a stream."""
    cpu: float = 0
    """The cores that its oldest execution may have used since the replica was last asked."""
    executions: int = 0
    longest_s: float = 0
    last_finished_s: float = math.inf
    """How long ago an execution last finished."""
    has_timeout: bool = False


@dataclass(frozen=True)
class RoutingUpdate:
    """What has changed of all that a caller needs to send requests."""

    is_whole: bool
    """Whether it is a manager's first to this caller, so that whatever it lacks is gone."""
    routes: RouteChanges
    replica_sets: dict[str, ReplicaSetInfo | None]
    """By `load_id`. None for a loaded version that has left the routes."""
    pools: dict[str, list[Replica | None]]
    """Each pool's replicas by rank. The list is empty for a pool that is gone."""
    ingresses: int
    started_with: Settings | None
    """The settings that the manager started with. None until its start-up is over."""
    fatal: str
    """Why the server must not start, if it must not."""


class ManagerApi(ModelControl, Monitoring, Protocol):
    async def report(self, report: MetricsReport) -> float:
        """Gives the seconds until the next is wanted, which are more in a large cluster."""

    async def add_trace(self, records: list[Record]) -> None: ...

    async def update(self, member: Member) -> None:
        """Replace the calling process's description. Returns when every caller knows of it."""

    async def load_failed(self, reason: str) -> None: ...

    async def restarting(self) -> None:
        """Say that the replica is about to exit, although its load has not failed."""

    async def later_load_ended(
        self, load_id: str, failure: str, config: ModelConfig | None
    ) -> None:
        """Report why a model failed to load, or that it now has loaded, and any new config."""

    async def claim(self) -> ReplicaClaim:
        """What a new replica is to run, and where. Raises RequestError if no GPU is left for it."""

    async def pause_before_loading(self) -> float:
        """The seconds that a new replica must wait, because those before it kept dying."""

    async def start_up_delay(self) -> str:
        """Wait for the start-up. If an outage delays it, the first to ask is told the cause."""

    async def wake(self, load_id: str) -> None:
        """Wait until a loaded version has a replica. Raises RequestError if it gets none."""

    async def replace_failing(self, load_id: str, replica: str) -> None:
        """Report a replica that fails a model's every request, while its others answer them."""

    async def find_cycle(
        self, caller: str, callee: str, waited_s: float, for_resource: bool = False
    ) -> list[str]: ...


class MemberApi(Protocol):
    async def apply_routes(self, update: RoutingUpdate) -> None: ...

    async def apply_settings(self, live: LiveSettings) -> None:
        """Take up the settings that need no restart."""

    async def flush(self) -> list[ModelKey]:
        """Report this process's metrics now. A replica gives its resident models."""

    async def machine(self) -> NodeMetrics: ...

    async def settled(self, load_id: str) -> None:
        """Waits until nothing here can reach a loaded version by routes that were replaced."""

    async def released(self, load_id: str) -> None:
        """Waits until this caller has its answers from a loaded version that is in no route."""


class GivenModel(NamedTuple):
    registration: Registration
    has_served: bool
    set_aside: str


class ReplicaApi(MemberApi, Protocol):
    async def set_models(self, models: list[GivenModel], others_serve: bool) -> None:
        """The first call from each manager. `others_serve` is about the pool's other replicas."""

    async def add_model(self, registration: Registration, needs_config: bool) -> ModelConfig | None:
        """As `ModelPool.prepare`. Raises RequestError if the load fails."""

    async def config_of(self, load_id: str) -> ModelConfig:
        """As `PooledModel.completed_config`."""

    async def remove_model(self, load_id: str) -> None: ...

    async def reload_model(self, load_id: str) -> None: ...

    async def set_model_aside(self, load_id: str, cause: str) -> None: ...

    async def sequences_ended(self, load_id: str) -> None: ...

    async def activity(self) -> dict[str, Activity]:
        """By `load_id`, for the models that are running and those that were used last."""

    async def abandon_load(self) -> None:
        """Exit if it is still starting, which Serve would wait for and cannot interrupt."""

    async def exit(self, stuck: bool) -> None:
        """End the process, so that Serve replaces it. If `stuck`, log where each thread is."""


class StartUpProgress(NamedTuple):
    lines: list[tuple[int, str]]
    """New lines for the log, each with its level."""
    finished: bool
    fatal: str

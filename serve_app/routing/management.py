"""What a front end may ask of the whole server, apart from inference."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from serve_app.config.live_settings import SettingsChange
from serve_app.core.model_id import ModelId
from serve_app.repository.load_override import LoadOverride
from serve_app.telemetry.counts import Counts, ModelKey
from serve_app.telemetry.machine import NodeMetrics
from serve_app.telemetry.trace_file import Record

ModelState: TypeAlias = Literal["", "LOADING", "READY", "UNLOADING", "UNAVAILABLE"]
UNLOADED = "unloaded"


class IndexEntry(NamedTuple):
    """One line of the index. A model that was never loaded has only a name."""

    name: str
    version: int | None = None
    state: ModelState = ""
    reason: str = ""
    """Why it is not ready or, if it is, why its last reload failed."""

    @property
    def has_failed(self) -> bool:
        return self.state in ("READY", "UNAVAILABLE") and self.reason not in ("", UNLOADED)


class ModelControl(Protocol):
    """The repository API. A call raises RequestError, or returns once the whole server knows."""

    async def index(self, ready_only: bool) -> list[IndexEntry]: ...

    async def load(self, name: str, override: LoadOverride | None) -> None: ...

    async def unload(self, name: str, dependents: bool) -> None: ...

    async def describe(self, id: ModelId, version: int) -> None:
        """Complete the config of a version that loads on demand, by loading it."""


class RunningReplica(NamedTuple):
    """A replica that takes requests."""

    key: ModelKey
    node: str


@dataclass(frozen=True)
class TelemetrySnapshot:
    here: str
    """The node of whoever asked."""
    targets: list[str]
    """The nodes that have an ingress."""
    counters: dict[str, Counts]
    """By the node, among `targets`, that reports them. So are the gauges."""
    gauges: dict[str, Counts]
    replicas: list[RunningReplica]
    ingresses: list[str]
    """The node of each ingress."""
    rows: list[IndexEntry]
    """The versions that are not ready, or whose last reload failed."""
    machines: list[NodeMetrics]


class Monitoring(Protocol):
    async def snapshot(self, for_scrape: bool) -> TelemetrySnapshot:
        """The server's metrics, which count every request that was answered before the call.

        One `for_scrape` has the machines' metrics too, and only this node's counters and gauges.
        """

    def save_trace(self, records: list[Record]) -> None:
        """Have a request's records added to the trace file. This does not wait."""

    async def change(self, change: SettingsChange) -> None:
        """Change the log or trace settings. Returns when every process has the change."""

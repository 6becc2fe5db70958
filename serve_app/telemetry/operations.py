"""What a frontend may ask about the whole server."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from serve_app.control.orders import Row
from serve_app.telemetry.counts import Counts, Key
from serve_app.telemetry.live import Change
from serve_app.telemetry.machine import Machine


class Running(NamedTuple):
    """A replica that takes requests."""

    key: Key
    node: str


@dataclass(frozen=True)
class Snapshot:
    here: str
    """The node of whoever asked."""
    targets: list[str]
    """The nodes that have an ingress."""
    counters: dict[str, Counts]
    """By target, as are the gauges."""
    gauges: dict[str, Counts]
    replicas: list[Running]
    ingresses: list[str]
    """The node of each."""
    rows: list[Row]
    machines: list[Machine]


class Operations(Protocol):
    async def snapshot(self, machines: bool) -> Snapshot:
        """It has every request that was answered before the call."""

    async def change(self, change: Change) -> None:
        """Returns when every process has it."""

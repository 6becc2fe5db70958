"""A loaded version as its callers see it: a servable that chooses a replica for each request."""

import asyncio
import random
import zlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from deployments.links.channel import Address, Transport
from deployments.links.connection import Connection
from deployments.links.pending_requests import PendingRequests
from serve_app.core.errors import Code, quote
from serve_app.core.messages import Request, Respond, failure

_REDIAL_S = 3
_random = random.Random()  # Models seed the shared one.


class Replica(NamedTuple):
    id: str
    address: Address
    has_readiness: bool


class ReplicaSetInfo(NamedTuple):
    """What the manager tells callers of one loaded version."""

    model: str
    stateful: bool
    waiting_limits: tuple[int, int] | None
    """If it scales: how many requests, of how many bytes, may wait for it to have a replica."""
    replicas_by_rank: list[Replica | None]
    """With sequences, a replica keeps its rank for life, and a dead one leaves None there."""


class ReplicaSet:
    def __init__(
        self,
        info: ReplicaSetInfo,
        transport: Transport,
        eager: bool,
        wake: Callable[[], Awaitable[None]],
        on_change: Callable[[], None],
    ) -> None:
        """Unless it is `eager`, it connects on first use. `on_change` hears of its readiness."""
        self._model, self._stateful, limits, _ = info
        self._transport = transport
        self._on_change = on_change
        self._pending = None if limits is None else PendingRequests(self._model, limits, wake)
        self._connected = eager
        self._replicas_by_rank: Sequence[Replica | None] = []
        self._replicas: dict[str, Replica] = {}
        self._connections: dict[str, Connection] = {}

    def set_replicas(self, replicas_by_rank: Sequence[Replica | None]) -> None:
        before = self._replicas
        self._replicas_by_rank = replicas_by_rank
        self._replicas = {each.id: each for each in replicas_by_rank if each is not None}
        for id, connection in list(self._connections.items()):
            if id not in self._replicas:
                connection.retire()
        if self._connected:
            for id in self._replicas.keys() - before.keys():
                self._connect(id)

    def close(self) -> None:
        self.set_replicas([])
        if self._pending is not None:
            self._pending.reject_all(f"model {self._model!r} was unloaded")
            self._pending = None

    def _connect_all(self) -> None:
        self._connected = True
        for id in self._replicas:
            self._connect(id)

    def _connect(self, id: str) -> None:
        if id not in self._replicas or id in self._connections:
            return

        def retired() -> None:
            del self._connections[id]
            self._on_change()
            # If the replica is gone, the routes will say so by then.
            asyncio.get_running_loop().call_later(_REDIAL_S, self._connect, id)

        address = self._replicas[id].address
        self._connections[id] = Connection(self._model, self._transport, address, retired)
        self._on_change()
        # Of equally busy replicas the first is chosen: one on this node, but not every caller's.
        shuffled = _random.sample(list(self._connections.items()), len(self._connections))
        self._connections = dict(sorted(shuffled, key=lambda x: not x[1].is_local))
        if self._pending:
            for request, respond in self._pending.take_all().items():
                self.submit(request, respond)

    @property
    def waiting(self) -> int:
        return len(self._pending or ())

    @property
    def ready(self) -> bool:
        if self._pending is not None:
            return True
        reachable = len(self._connections if self._connected else self._replicas)
        if self._stateful:  # Only one rank can serve a sequence, so each must have a replica.
            return reachable >= max(1, len(self._replicas_by_rank))
        return reachable > 0

    async def probe(self) -> bool:
        if not any(replica.has_readiness for replica in self._replicas.values()):
            return True
        if not self._connected:
            self._connect_all()
        return all(await asyncio.gather(*(each.probe() for each in self._connections.values())))

    def submit(self, request: Request, respond: Respond) -> None:
        if not self._connected:
            self._connect_all()
        pinned = self._stateful and request.correlation_id and self._replicas_by_rank
        connection = self._for_sequence(request.correlation_id) if pinned else self._least_busy()
        if connection is not None:
            connection.submit(request, respond)
        elif self._pending is not None:
            self._pending.hold(request, respond)
        elif pinned:
            sequence = f"sequence {quote(request.correlation_id)} of model {self._model!r}"
            respond(failure(f"the replica for {sequence} died, with its state", Code.UNAVAILABLE))
        else:
            respond(failure(f"model {self._model!r} has no running replica", Code.UNAVAILABLE))

    def _for_sequence(self, sequence: int | str) -> Connection | None:
        """The replica of a sequence. Every caller works out the same rank, so none has to ask."""
        number = sequence if isinstance(sequence, int) else zlib.crc32(sequence.encode())
        replica = self._replicas_by_rank[number % len(self._replicas_by_rank)]
        return self._connections.get(replica.id) if replica else None

    def _least_busy(self) -> Connection | None:
        best = None
        for candidate in self._connections.values():
            if best is None or len(candidate.calls) < len(best.calls):
                best = candidate
        return best

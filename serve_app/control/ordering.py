"""The order of loads and unloads that overlap in time. For each model, the last call wins."""

import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from serve_app.control.digests import Candidates
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import Notifier


@dataclass(eq=False)
class Ticket:
    """A load, unload, poll or start-up in progress, and what later ones have done meanwhile."""

    number: int
    name: str
    """The model that a client named, if any."""
    found: Candidates | None = None
    """What it is to load. None while it reads the repositories."""
    unloaded: set[ModelId | str] = field(default_factory=set)
    """The models, by id or by name, that later calls have unloaded."""
    superseded: set[ModelId] = field(default_factory=set)
    """The models that later calls have loaded."""

    def is_unloaded(self, id: ModelId) -> bool:
        return id in self.unloaded or id.name in self.unloaded

    def may_load(self, id: ModelId) -> bool:
        return not self.is_unloaded(id) and id not in self.superseded


@dataclass(eq=False)
class _Waiter:
    rank: tuple[bool, int]
    wants: Callable[[], set[ModelId]]


class CallOrder:
    """Numbers the calls as they arrive, and lets one at a time change each model."""

    def __init__(self) -> None:
        self.locked: set[ModelId] = set()
        self._count = 0
        self._open: list[Ticket] = []
        self._waiters: list[_Waiter] = []
        self._changed = Notifier()

    @contextlib.contextmanager
    def ticket(self, name: str = "") -> Iterator[Ticket]:
        """A call's place in the order. Take it before the call's first `await`."""
        self._count += 1
        self._open.append(ticket := Ticket(self._count, name))
        try:
            yield ticket
        finally:
            self._open.remove(ticket)
            self._changed.notify()

    def before(self, ticket: Ticket) -> list[Ticket]:
        return self._open[: self._open.index(ticket)]

    def note_found(self, ticket: Ticket, found: Candidates) -> None:
        ticket.found = dict(found)
        self._changed.notify()

    def note_loaded(self, ticket: Ticket, ids: Collection[ModelId]) -> None:
        for earlier in self.before(ticket):
            earlier.superseded.update(ids)
        self._changed.notify()

    def note_unloaded(self, ticket: Ticket, models: Collection[ModelId | str]) -> None:
        for earlier in self.before(ticket):
            earlier.unloaded.update(models)
        self._changed.notify()

    async def earlier_reads(self, ticket: Ticket) -> None:
        """Wait until it is known what each earlier call loads."""
        await self._changed.wait_until(
            lambda: all(each.found is not None for each in self.before(ticket))
        )

    async def earlier_calls(self, ticket: Ticket, ids: Iterable[ModelId]) -> None:
        """Wait for the earlier calls that name these models, whose configs are to be kept."""
        names = {id.name for id in ids}
        await self._changed.wait_until(
            lambda: all(each.name not in names for each in self.before(ticket))
        )

    @contextlib.asynccontextmanager
    async def lock(
        self, ticket: Ticket, wants: Callable[[], set[ModelId]], unloads: bool = False
    ) -> AsyncIterator[set[ModelId]]:
        """Lock the models that a call still `wants` when its turn comes, and yield them.

        Unloads go first, and then the newest load. If that succeeds, the older ones need not run.
        """
        waiter = _Waiter((unloads, ticket.number), wants)
        self._waiters.append(waiter)
        try:
            await self._changed.wait_until(lambda: self._is_next(waiter))
        finally:
            self._waiters.remove(waiter)
            self._changed.notify()
        ids = wants()
        self.locked |= ids
        try:
            yield ids
        finally:
            self.locked -= ids
            self._changed.notify()

    def _is_next(self, waiter: _Waiter) -> bool:
        ids = waiter.wants()
        if ids & self.locked:
            return False
        ahead = (other.wants() for other in self._waiters if other.rank > waiter.rank)
        return not any(theirs & ids and not theirs & self.locked for theirs in ahead)

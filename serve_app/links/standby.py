"""Tells callers which of their requests start, so that after a death they know which never did.

A caller takes the first few requests that it has out with a replica, its window, to start at once.
It marks the others as standby, and the replica runs one of those only when a `Starting` message for
it is sure to reach the caller: it is in a Unix socket, or the caller has confirmed it.
"""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Collection, Sized
from typing import Protocol

from serve_app.core.messages import Request
from serve_app.links.multiplexer import Stream
from serve_app.links.wire import Starting
from serve_app.scheduling.executions import Executions
from serve_app.scheduling.job import BeforeStart, Job

_DELIVERY_TIMEOUT_S = 1
_LOOKAHEAD_S = 0.02
_MOST_BATCHES_AHEAD = 64


class SchedulerView(Protocol):
    """What links need of a model's scheduler, whether or not the model is resident."""

    announce: BeforeStart

    @property
    def executions(self) -> Executions: ...

    @property
    def has_idle_instance(self) -> bool: ...

    def withdraw(self, request: Request) -> None: ...


class StandbyRequests:
    """The standby requests of all callers that are not yet free to start."""

    def __init__(self, scheduler: SchedulerView, window: int) -> None:
        self.scheduler = scheduler
        self.window = window
        self.notices: dict[Request, StartNotices] = {}
        scheduler.announce = self._announce

    def for_caller(self, stream: Stream, requests: Sized) -> "StartNotices":
        return StartNotices(self, stream, requests)

    def _announce(self, batch: list[Job]) -> Awaitable[list[Job]] | None:
        if not self.notices:
            return None
        by_caller: dict[StartNotices, list[Request]] = {}
        for job in batch:
            if (caller := self.notices.get(job.request)) is not None:
                by_caller.setdefault(caller, []).append(job.request)
        deliveries = [
            each for caller, requests in by_caller.items() for each in caller.send(requests)
        ]
        return self._when_delivered(batch, deliveries) if deliveries else None

    async def _when_delivered(
        self, batch: list[Job], deliveries: list[asyncio.Future[bool]]
    ) -> list[Job]:
        await asyncio.wait(deliveries, timeout=_DELIVERY_TIMEOUT_S)
        # A caller that cannot be reached gets its requests back, or each would hold up the model.
        for caller in {self.notices[job.request] for job in batch if job.request in self.notices}:
            for request in list(caller.waiting):
                self.scheduler.withdraw(request)
        return [job for job in batch if job.request not in self.notices]


class StartNotices:
    """One caller's standby requests."""

    def __init__(self, standby: StandbyRequests, stream: Stream, requests: Sized) -> None:
        """`requests` are all that the caller has in this replica."""
        self._standby = standby
        self._stream, self._channel = stream, stream.channel
        self._requests = requests
        self.waiting: dict[Request, asyncio.Future[bool] | None] = {}
        """Those that may not start yet, each with the delivery of its notice once that is sent."""
        self._unannounced: OrderedDict[Request, int] = OrderedDict()  # With their call ids.

    def add(self, request: Request, call: int) -> None:
        self._standby.notices[request] = self
        self.waiting[request] = None
        self._unannounced[request] = call

    def answered(self, request: Request) -> None:
        self._release([request])
        if not self._channel.is_local and (ahead := self._next_in_line()):
            self._send_notice(ahead)

    def send(self, requests: list[Request]) -> list[asyncio.Future[bool]]:
        """Announce requests that are to run now. Gives the deliveries to wait for."""
        fresh = [request for request in requests if request in self._unannounced]
        if self._channel.is_local:
            self._stream.send(self._notice(fresh))
            if self._channel.deliver_now():
                self._release(requests)
                return []
            self._await_delivery(fresh)
        elif fresh:
            self._send_notice(dict.fromkeys([*fresh, *self._next_in_line()]))
        return [delivery for request in requests if (delivery := self.waiting[request])]

    @property
    def _window(self) -> int:
        """Between nodes a notice takes a round trip, so the notices run ahead of the model."""
        if self._channel.is_local:
            return self._standby.window
        execution_s = self._standby.scheduler.executions.last_s or _LOOKAHEAD_S * 2
        batches = min(_MOST_BATCHES_AHEAD, 2 + int(_LOOKAHEAD_S / execution_s))
        return self._standby.window * batches

    def _next_in_line(self) -> list[Request]:
        announced = len(self._requests) - len(self._unannounced)
        return list(itertools.islice(self._unannounced, max(0, self._window - announced)))

    def _notice(self, requests: Collection[Request]) -> Starting:
        return Starting([self._unannounced.pop(request) for request in requests], self._window)

    def _send_notice(self, requests: Collection[Request]) -> None:
        self._stream.send(self._notice(requests))
        self._await_delivery(requests)

    def _await_delivery(self, requests: Collection[Request]) -> None:
        def release_if_delivered(delivery: asyncio.Future[bool]) -> None:
            if delivery.result():
                self._release(requests)

        delivery = self._channel.delivery()
        delivery.add_done_callback(release_if_delivered)
        self.waiting.update(dict.fromkeys(requests, delivery))

    def _release(self, requests: Collection[Request]) -> None:
        for request in requests:
            self._standby.notices.pop(request, None)
            self.waiting.pop(request, None)
            self._unannounced.pop(request, None)

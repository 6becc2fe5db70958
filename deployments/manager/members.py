"""The processes that are connected to the manager, and a way to call each."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from deployments.discovery.control_protocol import Member
from serve_app.core.tasks import Notifier
from serve_app.links.rpc import RpcChannel
from serve_app.telemetry.counts import ModelKey

BROADCAST_TIMEOUT_S = 5
"""How long new routes or settings wait for a process that does not answer."""


@dataclass(eq=False)
class MemberConnection:
    member: Member
    rpc: RpcChannel
    has_routes: bool = False
    """Whether this manager has sent it the whole routes, so that changes will do from now on."""
    resident: list[ModelKey] = field(default_factory=list)
    """The models that a replica had in memory when it last said."""

    def note_resident(self, answer: asyncio.Future[list[ModelKey]]) -> None:
        if not answer.exception():
            self.resident = answer.result()


class MemberRegistry:
    def __init__(self) -> None:
        self.connections: list[MemberConnection] = []
        self.changed = Notifier()
        self._by_app: dict[str, list[MemberConnection]] = {}
        self._awaited: dict[str, set[asyncio.Event]] = {}
        """By application, an event for each task that waits for a change in it."""

    def add(self, connection: MemberConnection) -> None:
        self.connections.append(connection)
        self._by_app.setdefault(connection.member.app, []).append(connection)

    def remove(self, connection: MemberConnection) -> None:
        self.connections.remove(connection)
        self._by_app[connection.member.app].remove(connection)
        if not self._by_app[connection.member.app]:
            del self._by_app[connection.member.app]

    def of(self, apps: Collection[str]) -> list[MemberConnection]:
        return [each for app in apps for each in self._by_app.get(app, ())]

    @property
    def subscribers(self) -> list[MemberConnection]:
        return [each for each in self.connections if each.member.subscribed]

    def note_change(self, app: str) -> None:
        self.changed.notify()
        for event in self._awaited.pop(app, ()):
            event.set()

    async def next_change(self, apps: Collection[str], timeout_s: float) -> None:
        """Wait for a change in these, or until it is time to ask Serve, which sends no events."""
        event, apps = asyncio.Event(), list(apps)
        for app in apps:
            self._awaited.setdefault(app, set()).add(event)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await event.wait()
        finally:
            for app in apps:
                self._awaited.get(app, set()).discard(event)
                if not self._awaited.get(app):
                    self._awaited.pop(app, None)


async def call_each(
    connections: Iterable[MemberConnection],
    method: Callable[..., Any],
    *args: Any,
    timeout_s: float | None = None,
) -> list[asyncio.Future[Any]]:
    """Call a method of each process, and wait until each has answered or died."""
    if answers := [each.rpc.call(method, *args) for each in connections]:
        await asyncio.wait(answers, timeout=timeout_s)
    return answers


def on_node_of(member: Member, function: Any, *args: Any) -> Any:
    """Run a function as a Ray task on a member's node. Gives an awaitable."""
    import ray

    on_node = {"ray.io/node-id": member.node}
    return ray.remote(num_cpus=0, max_retries=0, label_selector=on_node)(function).remote(*args)

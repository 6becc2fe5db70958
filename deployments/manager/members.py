"""The manager's ends of its lines: who is present, and a way to call each."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from deployments.discovery.control_protocol import Member
from deployments.links.rpc import RpcChannel


@dataclass(eq=False)
class MemberConnection:
    member: Member
    rpc: RpcChannel


class MemberRegistry:
    def __init__(self) -> None:
        self.connections: list[MemberConnection] = []
        self._changed = asyncio.Event()

    def of(self, apps: Collection[str]) -> list[MemberConnection]:
        return [each for each in self.connections if each.member.app in apps]

    @property
    def subscribers(self) -> list[MemberConnection]:
        return [each for each in self.connections if each.member.subscribed]

    def note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def change(self, timeout_s: float) -> None:
        """Waits for the next, but no longer than that."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout_s)


async def call_each(
    connections: Iterable[MemberConnection],
    method: Callable[..., Any],
    *args: Any,
    timeout_s: float | None = None,
) -> None:
    """Waits until each has answered or died."""
    if answers := [each.rpc.call(method, *args) for each in connections]:
        await asyncio.wait(answers, timeout=timeout_s)

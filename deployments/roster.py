"""The manager's ends of its lines: who is present, and a way to call each."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from deployments.dialogue import Member
from deployments.links.line import Line


@dataclass(eq=False)
class Present:
    member: Member
    line: Line


class Roster:
    def __init__(self) -> None:
        self.present: list[Present] = []
        self._changed = asyncio.Event()

    def of(self, apps: Collection[str]) -> list[Present]:
        return [each for each in self.present if each.member.app in apps]

    @property
    def followers(self) -> list[Present]:
        return [each for each in self.present if each.member.follows]

    def note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def change(self, timeout_s: float) -> None:
        """Waits for the next, but no longer than that."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout_s)


async def ask_each(
    present: Iterable[Present],
    method: Callable[..., Any],
    *args: Any,
    timeout_s: float | None = None,
) -> None:
    """Waits until each has answered or died."""
    if answers := [each.line.call(method, *args) for each in present]:
        await asyncio.wait(answers, timeout=timeout_s)

"""What the manager does for the process at the other end of one line."""

import math
import time
from typing import TYPE_CHECKING

from deployments.dialogue import Member, MemberSide
from deployments.links.channel import Channel
from deployments.links.line import Line
from deployments.roster import Present
from deployments.runs import Run
from serve_app.control.orders import Override, Row
from serve_app.log import logger, printable
from serve_app.tasks import spawn
from serve_app.telemetry.counts import Report
from serve_app.telemetry.live import Change
from serve_app.telemetry.operations import Snapshot

if TYPE_CHECKING:
    from deployments.manager import Manager


class Desk:
    """A `ManagerSide`."""

    def __init__(self, manager: "Manager", channel: Channel, member: Member) -> None:
        self._manager = manager
        self._reported = False
        self._came = time.time()
        self._serving_since = 0.0 if member.replica else math.inf
        line = Line(self, self._left)
        line.channel = channel
        self.present = Present(member, line)
        manager.roster.present.append(self.present)
        line.call(MemberSide.adopt, manager.monitor.live)
        spawn(self._changed())

    @property
    def _run(self) -> Run | None:
        app = self.present.member.app
        return next((run for run in self._manager.runs.values() if app in run.apps), None)

    async def _changed(self) -> None:
        self._manager.roster.note_change()
        await self._manager.tell_news()

    def _left(self) -> None:
        self._manager.roster.present.remove(self.present)
        member, run = self.present.member, self._run
        if run is not None and not run.stopping:
            if member.replica is not None:
                logger.warning("A replica of %s died on %s", printable(run.model), member.host)
                run.note_death(self._came, time.monotonic() - self._serving_since)
            elif member.config is None and not self._reported:
                run.note_death(self._came, 0)
                run.fail("its process died while loading: it crashed, exited or ran out of memory")
        spawn(self._changed())
        spawn(self._manager.monitor.save())

    async def report(self, report: Report) -> None:
        self._manager.monitor.ledger.receive(
            self.present.member.id, self.present.member.host, report
        )

    async def snapshot(self, machines: bool) -> Snapshot:
        rows = (await self._manager.controller).states()
        return await self._manager.monitor.snapshot(self.present.member.host, rows, machines)

    async def change(self, change: Change) -> None:
        await self._manager.controller
        await self._manager.monitor.change(change)

    async def update(self, member: Member) -> None:
        self.present.member = member
        if member.replica:
            self._serving_since = min(self._serving_since, time.monotonic())
        await self._changed()

    async def load_failed(self, reason: str) -> None:
        self._reported = True
        if (run := self._run) is not None:
            if run.has_served and reason != run.cause:
                what = printable(f"a new replica of {run.model} failed to load: {reason}")
                logger.error("%s", what)
            run.fail(reason)
            run.note_death(self._came, 0)
            self._manager.roster.note_change()

    async def restarting(self) -> None:
        self._reported = True

    async def pause_before_loading(self) -> float:
        if (run := self._run) is None or not run.pause_s:
            return 0
        logger.warning("%s keeps dying; it loads again in %g s", printable(run.model), run.pause_s)
        return run.pause_s

    async def has_served(self) -> bool:
        return self._run is not None and self._run.has_served

    async def wake(self, run: str) -> None:
        await self._manager.host.wake(run)

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        now = time.monotonic()
        return self._manager.waits.add(caller, callee, now - waited_s, now)

    async def index(self, ready_only: bool) -> list[Row]:
        return await (await self._manager.controller).index(ready_only)

    async def load(self, name: str, override: Override | None) -> None:
        await (await self._manager.controller).load(name, override)

    async def unload(self, name: str, dependents: bool) -> None:
        await (await self._manager.controller).unload(name, dependents)

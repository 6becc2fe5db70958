"""A caller's data plane, in step with the manager's news. No request waits on the manager."""

import asyncio
from functools import partial

from deployments.dialogue import ManagerSide, News
from deployments.links.link import Link
from deployments.membership import Membership
from deployments.store import Store
from serve_app.control.routes import RouteTable
from serve_app.data_plane import DataPlane
from serve_app.settings import Settings
from serve_app.tasks import spawn
from serve_app.telemetry.counts import Key
from serve_app.telemetry.live import Live
from serve_app.telemetry.machine import Machine, Sampler
from serve_app.telemetry.recorder import Recorder


class Follower:
    """What the ingress and a model's replica have in common: each calls models."""

    shares_process = False

    def __init__(self, settings: Settings, server: str, eager: bool) -> None:
        """An `eager` one connects to every replica, and not only to those that it comes to call."""
        self.store = Store(server)
        self.recorder = Recorder(self.pending)
        self.membership = Membership(self.store, self, self.recorder)
        self.data_plane = DataPlane(settings, self.membership, self.membership, self.recorder)
        self._sampler = Sampler(self.membership.member.host)
        self._keys: dict[str, Key] = {}
        self._eager = eager
        self._table = RouteTable(self.data_plane)
        self._links: dict[str, Link] = {}
        self._heard = asyncio.Event()

    async def plane(self) -> DataPlane:
        """Begin to follow. Most models call no other, and never do."""
        if not self.membership.member.follows:
            self.membership.update(follows=True)
        await self._heard.wait()
        return self.data_plane

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        try:
            async with asyncio.timeout(1):
                return await self.membership.ask(ManagerSide.find_cycle, caller, callee, waited_s)
        except TimeoutError:
            return []

    async def hear(self, news: News) -> None:
        before, self._links = self._links, {}
        for run, target in news.targets.items():
            wake = partial(self.membership.ask, ManagerSide.wake, run)
            link = before.pop(run) if run in before else Link(target, self._eager, wake)
            self._links[run] = link
            link.set_replicas(target.seats)
        routes = news.routes.routes
        self._keys = {run: Key(each.id, each.version) for each in routes for run in each.runs}
        self._table.apply(news.routes, self._links)
        if before:
            spawn(self._hang_up(list(before.values())))
        self._heard.set()

    def pending(self) -> list[tuple[Key, int]]:
        return [(self._keys[run], link.waiting) for run, link in self._links.items()]

    async def adopt(self, live: Live) -> None:
        self.data_plane.adopt(live)

    async def flush(self) -> None:
        self.membership.report()

    async def machine(self) -> Machine:
        return await asyncio.to_thread(self._sampler.sample, self.data_plane.tracer.live.settings)

    async def settled(self) -> None:
        await self._table.settled()

    async def _hang_up(self, links: list[Link]) -> None:
        await self.settled()
        for link in links:
            link.close()

    async def stop_following(self) -> None:
        for link in self._links.values():
            link.close()
        await asyncio.gather(self.membership.leave(), self.data_plane.tracer.close())

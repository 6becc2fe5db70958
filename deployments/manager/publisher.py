"""Sends callers what has changed of the routes and the replicas."""

import asyncio
from collections.abc import Callable

from deployments.discovery.control_protocol import MemberApi, ReplicaSetInfo, RoutingUpdate
from deployments.manager.members import BROADCAST_TIMEOUT_S, MemberRegistry
from deployments.manager.rounds import Rounds
from deployments.manager.state import StateLog
from serve_app.config.settings import Settings
from serve_app.core.tasks import Tasks
from serve_app.links.connection import Replica
from serve_app.routing.routes import RouteChanges, Routes

_PAUSE_S = 50e-6
"""Between two broadcasts of replicas, for each process: a tenth of a second for 2,000."""


class Publisher:
    def __init__(
        self, log: StateLog, registry: MemberRegistry, started_with: Callable[[], Settings | None]
    ) -> None:
        self.routes = Routes()
        """As the callers have them."""
        self.saves = self.sends = True
        self._log = log
        self._state = log.state
        self._registry = registry
        self._started_with = started_with
        self._has_routes = False
        self._replica_sets: dict[str, ReplicaSetInfo] = {}
        self._pools: dict[str, list[Replica | None]] = {}
        self._unsent = RouteChanges()
        self._saving = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None
        self._tasks = Tasks()
        self._rest: tuple[int, Settings | None, str] | None = None
        self._replica_rounds = Rounds(self._send_replicas, registry.connections, _PAUSE_S)

    async def publish(self) -> None:
        """Save the catalog and then send its routes, so a successor knows all that callers do.

        All who call this during one save share the next.
        """
        self._next = self._next or self._tasks.start(self._save_and_send())
        await asyncio.shield(self._next)

    async def _save_and_send(self) -> None:
        async with self._saving:
            self._next = None
            self._unsent = self._unsent.followed_by(self._state.catalog.take_changes())
            if self.saves:
                await self._log.save(self._unsent.routes)
            changes, self._unsent = self._unsent, RouteChanges()
            self._has_routes = True
            answers = self._send(changes)
        await _wait(answers)

    async def publish_replicas(self) -> None:
        """Tell callers of the processes that have come or gone."""
        await self._replica_rounds.next()

    async def _send_replicas(self) -> None:
        if self._has_routes:
            await _wait(self._send(RouteChanges()))

    def _send(self, changes: RouteChanges) -> list[asyncio.Future[None]]:
        before = {id for model in changes.routes for id in self.routes.load_ids_of(model)}
        self.routes.apply(changes)
        after = {id for model in changes.routes for id in self.routes.load_ids_of(model)}
        changed: dict[str, ReplicaSetInfo | None] = dict.fromkeys(before - after)
        for load_id in before - after:
            del self._replica_sets[load_id]
        for load_id in after - before:
            version = self._state.versions[load_id]
            pool, on_demand = self._state.pools[version.pool], version.registration.on_demand
            info = ReplicaSetInfo(version.policy, version.pool, pool.is_shared, on_demand)
            changed[load_id] = self._replica_sets[load_id] = info
        known, self._pools = self._pools, self._replicas_by_pool()
        pools = {id: it for id, it in self._pools.items() if it != known.get(id)}
        pools |= {id: [] for id in known.keys() - self._pools.keys()}

        ingresses = sum(each.member.accepts for each in self._registry.connections)
        rest = (ingresses, self._started_with(), self._state.fatal)
        has_news, self._rest = bool(changes.routes or pools or rest != self._rest), rest
        answers = []
        for caller in self._registry.subscribers if self.sends else ():
            update = RoutingUpdate(False, changes, changed, pools, *rest)
            if not caller.has_routes:
                caller.has_routes = True
                whole = self.routes.whole()
                update = RoutingUpdate(True, whole, dict(self._replica_sets), self._pools, *rest)
            elif not has_news:
                continue
            answers.append(caller.rpc.call(MemberApi.apply_routes, update))
        return answers

    def _replicas_by_pool(self) -> dict[str, list[Replica | None]]:
        return {
            id: pool.replicas([each.member for each in self._registry.of(pool.apps)])
            for id, pool in self._state.pools.items()
        }


async def _wait(answers: list[asyncio.Future[None]]) -> None:
    if answers:
        await asyncio.wait(answers, timeout=BROADCAST_TIMEOUT_S)

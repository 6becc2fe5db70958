"""Which pools are deployed. One starts with the server or with its first model."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

from deployments.manager.cluster_host import ClusterHost
from deployments.manager.state import ManagerState
from serve_app.config.settings import Settings
from serve_app.control.digests import digest
from serve_app.control.loader import Log
from serve_app.core.errors import LoadError
from serve_app.core.tasks import Tasks
from serve_app.repository.pooling import default_pool

_EMPTY_S = 60
"""How long a pool that the settings do not name stays without a model."""


class PoolDeployments:
    def __init__(
        self, settings: Settings, state: ManagerState, cluster: ClusterHost, log: Log
    ) -> None:
        self.load_ids: defaultdict[str, set[str]] = defaultdict(set)
        """The loaded versions in each pool, by the pool's id."""
        self.tasks = Tasks()
        self._settings = settings
        self._deployed = state.loaded_versions
        self._cluster = cluster
        self._log = log
        self._named = {*settings.pools, default_pool(settings)} - {""}
        self._ids: dict[str, str] = {}
        self._starting: dict[str, asyncio.Task[str]] = {}
        self._waiting: defaultdict[str, list[Callable[[str], None]]] = defaultdict(list)
        for load_id, version in state.pooled.items():
            self.load_ids[version.pool].add(load_id)

    def _digest(self, name: str) -> str:
        """A pool whose options have changed is a new pool, to which the models move."""
        options = self._settings.for_pool(name).model_dump_json()
        return digest(name, options, self._settings.local_link)

    def start_named(self) -> None:
        """Start the pools that the settings name, so that even the first load starts no process."""

        async def start(name: str) -> None:
            try:
                await self.running(name, lambda what: None)
            except LoadError as error:
                self._log(logging.ERROR, str(error))

        for name in self._named:
            self.tasks.spawn(start(name))
        for id in [id for id, deployed in self._deployed.items() if deployed.pool]:
            self.delete_if_unused(id)

    async def running(self, name: str, waiting: Callable[[str], None]) -> str:
        """The id of a pool, which is started if need be. Raises LoadError."""
        if (known := self._deployed.get(self._ids.get(name, ""))) and not known.stopping:
            return self._ids[name]
        if name not in self._starting:
            self._starting[name] = self.tasks.start(self._start(name))
        self._waiting[name].append(waiting)
        return await asyncio.shield(self._starting[name])

    async def _start(self, name: str) -> str:
        said = ""

        def waiting(what: str) -> None:
            nonlocal said
            for tell in self._waiting[name] if what or said else ():
                tell(what and f"{what}, for pool {name}")
            said = what

        wanted = self._digest(name)
        adopted = (id for id, it in self._deployed.items() if it.pool == wanted and not it.stopping)
        try:
            id = next(adopted, "") or await self._cluster.start_pool(name, wanted, waiting)
        except LoadError as error:
            raise LoadError(f"pool {name!r} cannot start: {error}") from None
        finally:
            del self._starting[name]
            self._waiting.pop(name, None)
        self._ids[name] = id
        self.delete_if_unused(id)
        return id

    def delete_if_unused(self, id: str) -> None:
        if self.load_ids[id] or (pool := self._deployed.get(id)) is None:
            return

        async def delete(after_s: float) -> None:
            await asyncio.sleep(after_s)
            if not self.load_ids[id] and not pool.stopping:
                pool.stopping = True
                await self._cluster.stop(id)

        name = pool.policy.queue_config.name
        if pool.pool != self._digest(name):
            self.tasks.spawn(delete(0))
        elif name not in self._named:
            self.tasks.spawn(delete(_EMPTY_S))

"""Which shared pools are deployed. One starts with the server or with its first model."""

import asyncio
import logging
from collections import defaultdict

from deployments.manager.pool_deployments import PoolDeployments, Waiting
from deployments.manager.state import ManagerState
from serve_app.config.serve_options import INGRESS_POOL
from serve_app.config.settings import Settings
from serve_app.control.digests import digest
from serve_app.control.loader import Log
from serve_app.core.errors import LoadError
from serve_app.core.tasks import Tasks
from serve_app.repository.pooling import default_pool

_EMPTY_S = 60
"""How long a pool that the settings do not name stays without a model."""


class SharedPools:
    def __init__(
        self, settings: Settings, state: ManagerState, deployments: PoolDeployments, log: Log
    ) -> None:
        self.tasks = Tasks()
        self._settings = settings
        self._state = state
        self._pools = state.pools
        self._deployments = deployments
        self._log = log
        self._named = {*settings.pools, default_pool(settings)} - {""}
        self._ids: dict[str, str] = {}
        self._starting: dict[str, asyncio.Task[str]] = {}
        self._waiting: defaultdict[str, list[Waiting]] = defaultdict(list)

    def _digest(self, name: str) -> str:
        """A pool whose options have changed is a new pool, to which the models move."""
        options = self._settings.for_pool(name).model_dump_json()
        return digest(name, options, self._settings.local_link, self._settings.tcp_link)

    def start_named(self) -> None:
        """Start the pools that the settings name, so that even the first load starts no process."""

        async def start(name: str) -> None:
            try:
                await self.running(name, lambda what: None)
            except LoadError as error:
                self._log(logging.ERROR, str(error))

        for name in self._named:
            self.tasks.spawn(start(name))
        for id in [id for id, deployed in self._pools.items() if deployed.is_shared]:
            self.delete_if_unused(id)

    async def running(self, name: str, waiting: Waiting) -> str:
        """The id of a pool, which is started if need be. Raises LoadError."""
        if name == INGRESS_POOL:
            await self._deployments.await_ingress(waiting)
            return INGRESS_POOL
        if (known := self._pools.get(self._ids.get(name, ""))) and not known.stopping:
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
        adopted = (id for id, it in self._pools.items() if it.digest == wanted and not it.stopping)
        try:
            id = next(adopted, "") or await self._deployments.start_shared(name, wanted, waiting)
        except LoadError as error:
            raise LoadError(f"pool {name!r} cannot start: {error}") from None
        finally:
            del self._starting[name]
            self._waiting.pop(name, None)
        self._ids[name] = id
        self.delete_if_unused(id)
        return id

    def delete_if_unused(self, id: str) -> None:
        if self._state.load_ids.get(id) or (pool := self._pools.get(id)) is None or pool.is_ingress:
            return

        async def delete(after_s: float) -> None:
            await asyncio.sleep(after_s)
            if not self._state.load_ids.get(id) and not pool.stopping:
                await self._deployments.stop(id)

        if pool.digest != self._digest(pool.name):
            self.tasks.spawn(delete(0))
        elif pool.name not in self._named:
            self.tasks.spawn(delete(_EMPTY_S))

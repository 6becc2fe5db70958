"""The manager deployment: it runs model control for the cluster, and sends routes to callers.

Requests never pass through it, and it saves what a successor needs in order to take over.
"""

import asyncio
import logging

import ray
from ray import serve

from deployments.discovery.control_protocol import (
    Member,
    StartUpProgress,
)
from deployments.discovery.state_store import StateStore
from deployments.manager.applications import ServeClient
from deployments.manager.cluster_host import ClusterHost
from deployments.manager.health_checker import HealthChecker
from deployments.manager.members import MemberRegistry
from deployments.manager.monitor import Monitor
from deployments.manager.pool_deployments import PoolDeployments
from deployments.manager.publisher import Publisher
from deployments.manager.service import ManagerService
from deployments.manager.state import StateLog
from deployments.ray_transport import RayTransport
from serve_app.config.live_settings import LiveSettings
from serve_app.config.settings import Settings
from serve_app.control.controller import Controller
from serve_app.control.start_up_report import failure_summary, format_table
from serve_app.core.errors import LoadError, describe, is_transient
from serve_app.core.garbage import collect_garbage, without_collections
from serve_app.core.log import logger, printable
from serve_app.core.tasks import spawn
from serve_app.links.channel import Channel, MessageHandler
from serve_app.repository.support import ignored_settings
from serve_app.routing.wait_graph import WaitGraph

_REJOIN_S = 10
_LONGEST_RETRY_PAUSE_S = 60


class Manager:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, deployment: str, quiet: bool, replica_class: type
    ) -> None:
        """`deployment` is new for each deploy. With `quiet`, a launcher prints the start-up."""
        LiveSettings(settings).configure_logging()
        self.settings = settings
        self._deployment = deployment
        self._quiet = quiet
        self._log_lines: list[tuple[int, str]] = []
        self._outage = ""
        self._outage_reported = False
        self._store = StateStore(serve.get_replica_context().app_name)
        state_log = await asyncio.to_thread(StateLog, self._store)
        self.state = state_log.state
        self._has_started = self._stopping = self._replaced = False
        self.registry = MemberRegistry()
        saved = await asyncio.to_thread(self._store.metrics)
        self.monitor = Monitor(settings, self._store, self.registry, saved)
        self.health = HealthChecker(self.registry, self.state)
        self.publisher = Publisher(
            state_log, self.registry, lambda: settings if self._has_started else None
        )
        self.waits = WaitGraph(self.publisher.routes.steps_of)
        store, serve_client = self._store, ServeClient(replica_class)
        self.deployments = PoolDeployments(
            settings, store.server, self.registry, self.state.pools, self._log, serve_client
        )
        await self.deployments.add_ingress()
        publish = self.publisher.publish
        self.host = ClusterHost(
            settings, self.state, store, self.registry, self.deployments, publish, self._log
        )
        self.controller: asyncio.Future[Controller] = asyncio.get_running_loop().create_future()
        self._transport = RayTransport()
        address = await self._transport.listen(self._accept, settings)
        await asyncio.to_thread(self._store.set_manager_address, address)
        spawn(collect_garbage())
        self._starting = spawn(self._start())
        self._checking = spawn(self.health.run())

    async def progress(self, seen: int) -> StartUpProgress:
        """The start-up's log lines after the first `seen`, for `manta serve` to print."""
        await self.registry.changed.wait_until(
            lambda: len(self._log_lines) > seen or self._has_started, timeout_s=0.5
        )
        return StartUpProgress(self._log_lines[seen:], self._has_started, self.state.fatal)

    def _log(self, level: int, text: str) -> None:
        if self._quiet and not self._has_started:
            self._log_lines.append((level, text))
            self.registry.changed.notify()
        else:
            logger.log(level, "%s", text)

    def _accept(self, channel: Channel, member: Member) -> MessageHandler:
        if self._replaced:
            channel.close()
        return ManagerService(self, channel, member).connection.rpc

    # The start-up.

    async def _start(self) -> None:
        state = self.state
        try:
            await self._take_over()
            controller = Controller(
                self.settings, self.host, state.catalog, self._log, advises_pools=True
            )
            self.host.shared_pools.start_named()
            self.controller.set_result(controller)
            await self.publisher.publish()
            if state.started == self._deployment:
                self._quiet = False  # The launcher has stopped asking.
                logger.warning("The manager died; this one takes over its models")
            else:
                state.fatal = await self._start_up(controller)
            controller.start_polling()
        except Exception as error:
            logger.debug("the start-up failed", exc_info=True)
            state.fatal = str(error) if isinstance(error, LoadError) else describe(error)
        if state.fatal and not self._quiet:
            logger.error("%s", state.fatal)
        state.started = self._deployment
        self._has_started = True
        self.registry.changed.notify()
        await self.publisher.publish()
        if not state.fatal:  # Without exit_on_error, it serves the models that did load.
            await self._retry_during_outage(self.controller.result(), "")

    async def _start_up(self, controller: Controller) -> str:
        """Load the models. Gives why the server must not start, or nothing."""
        for warning in ignored_settings(self.settings):
            self._log(logging.WARNING, warning)
        with without_collections():
            fatal = await self._load_models(controller)
        if fatal and not self._quiet:  # Nothing starts an application again that Serve has failed.
            return await self._retry_during_outage(controller, fatal)
        return fatal

    async def _retry_during_outage(self, controller: Controller, fatal: str) -> str:
        """Load the models again and again, for as long as what they lack may come back."""
        pause_s = 1
        while outage := fatal if is_transient(fatal) else self.state.catalog.outage():
            self._outage = f"{outage}. Manta keeps trying."
            logger.error("%s", printable(self._outage))
            self.registry.changed.notify()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_RETRY_PAUSE_S)
            fatal = await self._load_models(controller)
        return fatal

    async def start_up_delay(self) -> str:
        await self.registry.changed.wait_until(
            lambda: self._has_started or (self._outage and not self._outage_reported)
        )
        self._outage_reported = True
        return "" if self._has_started else self._outage

    async def _load_models(self, controller: Controller) -> str:
        try:
            rows = await controller.start_up()
        except LoadError as error:
            return f"{error} (as the head node, {ray.util.get_node_ip_address()}, sees it)"
        self._log(logging.INFO, "Models:\n" + format_table(rows))
        failed = self.state.catalog.routes().failed
        return failure_summary(failed) if self.settings.exit_on_error else ""

    async def _take_over(self) -> None:
        """Keep what a predecessor had in service, and delete whatever else it left."""
        catalog, running = self.state.catalog, await self.deployments.own_applications()
        running[self._store.server] = 0  # The ingress. No route needs to wait for it.
        pools, versions = self.state.pools, self.state.versions
        alive = {id for id, pool in pools.items() if pool.apps.keys() <= running.keys()}
        alive = {id for id in alive if pools[id].has_served and not pools[id].stopping}
        catalog.drop_lost_models({id for id, version in versions.items() if version.pool in alive})
        in_service = catalog.load_ids() & versions.keys()
        kept = {id for id in alive if pools[id].is_shared} | {
            versions[id].pool for id in in_service
        }
        for load_id in versions.keys() - in_service:
            spawn(self.host.stop(load_id))
        draining = {id for id in alive if id in self.state.load_ids}  # They go with their models.
        for id in pools.keys() - kept - draining:
            pools[id].stopping = True
            spawn(self.deployments.stop(id))
        known = {app for pool in pools.values() for app in pool.apps}
        spawn(self.deployments.delete(list(running.keys() - known)))
        # Until its replicas have called, a model would seem to have none.
        expected = {app: running[app] for id in kept for app in pools[id].apps}
        await self.registry.changed.wait_until(
            lambda: all(len(self.registry.of([app])) >= n for app, n in expected.items()), _REJOIN_S
        )

    # The shutdown.

    async def __del__(self) -> None:
        """Remove the models with the application, but leave them to a successor on an update."""
        if not hasattr(self, "_starting") or self._stopping:
            return
        self._stopping, self.publisher.saves = True, False
        self._starting.cancel()
        self._checking.cancel()
        self.host.shared_pools.tasks.cancel_now()
        if self.controller.done():
            await self.controller.result().close()
        serve_client, name = self.deployments.serve, self._store.server
        while (own := (await serve_client.statuses()).get(name)) and own.status == "DELETING":
            ingress = own.deployments.get("ingress")
            if ingress is None or not any(ingress.replica_states.values()):
                for pool in self.state.pools.values():
                    pool.stopping = True
                await self.deployments.delete(list(await self.deployments.own_applications()))
                await self.monitor.close()
                await asyncio.to_thread(self._store.clear)
                break
            await self.registry.next_change([name], 0.1)
        self._replaced, self.publisher.sends = True, False
        await self.monitor.close()
        self._transport.stop_listening()

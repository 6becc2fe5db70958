"""The manager deployment: it runs model control for the cluster, and sends routes to callers.

Requests never pass through it, and it saves what a successor needs in order to take over.
"""

import asyncio
import logging
import pickle
from dataclasses import dataclass, field

import ray
from ray import serve

from deployments.discovery.control_protocol import (
    Member,
    MemberApi,
    RoutingSnapshot,
    StartUpProgress,
)
from deployments.discovery.state_store import StateStore
from deployments.links.channel import Channel, MessageHandler
from deployments.links.ray_transport import RayTransport
from deployments.manager.applications import ServeClient
from deployments.manager.cluster_host import ClusterHost
from deployments.manager.health_checker import HealthChecker
from deployments.manager.loaded_version import LoadedVersion
from deployments.manager.members import BROADCAST_TIMEOUT_S, MemberRegistry, call_each
from deployments.manager.monitor import Monitor
from deployments.manager.service import ManagerService
from serve_app.config.live_settings import LiveSettings
from serve_app.config.settings import Settings
from serve_app.control.catalog import Catalog
from serve_app.control.controller import Controller
from serve_app.control.start_up_report import failure_summary, format_table
from serve_app.core.errors import LoadError, describe, is_transient
from serve_app.core.log import logger, printable
from serve_app.core.tasks import spawn
from serve_app.repository.support import ignored_settings
from serve_app.routing.routes import Routes
from serve_app.routing.wait_graph import WaitGraph

_REJOIN_S = 10
_LONGEST_RETRY_PAUSE_S = 60


@dataclass
class _State:
    catalog: Catalog = field(default_factory=Catalog)
    loaded_versions: dict[str, LoadedVersion] = field(default_factory=dict)
    started: str = ""
    """The deployment whose start-up is over."""
    fatal: str = ""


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
        self._state: _State = await asyncio.to_thread(self._store.state) or _State()
        self._saving = asyncio.Lock()
        self._routes: Routes | None = None
        self._has_started = self._stopping = self._replaced = False
        self.registry = MemberRegistry()
        saved = await asyncio.to_thread(self._store.metrics)
        self.monitor = Monitor(settings, self._store, self.registry, saved)
        self.loaded_versions = self._state.loaded_versions
        self.health = HealthChecker(self.registry, self.loaded_versions)
        self.waits = WaitGraph(lambda label: (self._routes or Routes()).steps_of(label))
        self.host = ClusterHost(
            settings,
            self._store,
            self.registry,
            self.loaded_versions,
            self._publish,
            self._log,
            ServeClient(replica_class),
        )
        self.controller: asyncio.Future[Controller] = asyncio.get_running_loop().create_future()
        self._transport = RayTransport()
        address = await self._transport.listen(self._accept, settings.local_link)
        await asyncio.to_thread(self._store.set_manager_address, address)
        self._starting = spawn(self._start())
        self._checking = spawn(self.health.run())

    async def progress(self, seen: int) -> StartUpProgress:
        """The start-up's log lines after the first `seen`, for `manta serve` to print."""
        await self.registry.changed.wait_until(
            lambda: len(self._log_lines) > seen or self._has_started, timeout_s=0.5
        )
        return StartUpProgress(self._log_lines[seen:], self._has_started, self._state.fatal)

    def _log(self, level: int, text: str) -> None:
        if self._quiet and not self._has_started:
            self._log_lines.append((level, text))
            self.registry.changed.notify()
        else:
            logger.log(level, "%s", text)

    # Routing snapshots.

    def _accept(self, channel: Channel, member: Member) -> MessageHandler:
        if self._replaced:
            channel.close()
        return ManagerService(self, channel, member).connection.rpc

    async def _publish(self) -> None:
        """Save the catalog and then send its routes, so a successor knows all that callers do."""
        async with self._saving:
            routes = self._state.catalog.routes()
            if not self._stopping:
                await asyncio.to_thread(self._store.set_state, pickle.dumps(self._state))
            self._routes = routes
        await self.send_snapshot()

    async def send_snapshot(self) -> None:
        if self._routes is None or self._replaced:
            return
        replica_sets = {
            id: loaded.replica_set(self.host.members(loaded))
            for id in self._routes.load_ids
            if (loaded := self.loaded_versions.get(id))
        }
        snapshot = RoutingSnapshot(
            self._routes,
            replica_sets,
            sum(each.member.accepts for each in self.registry.connections),
            self.settings if self._has_started else None,
            self._state.fatal,
        )
        callers = self.registry.subscribers
        await call_each(callers, MemberApi.apply_snapshot, snapshot, timeout_s=BROADCAST_TIMEOUT_S)

    # The start-up.

    async def _start(self) -> None:
        state = self._state
        try:
            await self._take_over()
            controller = Controller(self.settings, self.host, state.catalog, self._log)
            self.controller.set_result(controller)
            await self._publish()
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
        await self._publish()
        if not state.fatal:  # Without exit_on_error, it serves the models that did load.
            await self._retry_during_outage(self.controller.result(), "")

    async def _start_up(self, controller: Controller) -> str:
        """Load the models. Gives why the server must not start, or nothing."""
        for warning in ignored_settings(self.settings):
            self._log(logging.WARNING, warning)
        fatal = await self._load_models(controller)
        if fatal and not self._quiet:  # Nothing starts an application again that Serve has failed.
            return await self._retry_during_outage(controller, fatal)
        return fatal

    async def _retry_during_outage(self, controller: Controller, fatal: str) -> str:
        """Load the models again and again, for as long as what they lack may come back."""
        pause_s = 1
        while outage := fatal if is_transient(fatal) else self._state.catalog.outage():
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
        failed = self._state.catalog.routes().failed
        return failure_summary(failed) if self.settings.exit_on_error else ""

    async def _take_over(self) -> None:
        """Keep what a predecessor had in service, and delete whatever else it left."""
        catalog, running = self._state.catalog, await self.host.own_applications()
        versions = self.loaded_versions
        alive = {id for id, loaded in versions.items() if loaded.apps.keys() <= running.keys()}
        catalog.drop_lost_models(alive)
        for id in versions.keys() - catalog.load_ids():
            versions[id].stopping = True
            spawn(self.host.stop(id))
        known = {app for loaded in versions.values() for app in loaded.apps}
        spawn(self.host.delete(list(running.keys() - known)))
        # Until its replicas have called, a model would seem to have none.
        expected = {app: running[app] for id in catalog.load_ids() for app in versions[id].apps}
        await self.registry.changed.wait_until(
            lambda: all(len(self.registry.of([app])) >= n for app, n in expected.items()), _REJOIN_S
        )

    # The shutdown.

    async def __del__(self) -> None:
        """Remove the models with the application, but leave them to a successor on an update."""
        if not hasattr(self, "_starting") or self._stopping:
            return
        self._stopping = True
        self._starting.cancel()
        self._checking.cancel()
        if self.controller.done():
            await self.controller.result().close()
        serve_client, name = self.host.serve, self._store.server
        while (own := (await serve_client.statuses()).get(name)) and own.status == "DELETING":
            ingress = own.deployments.get("ingress")
            if ingress is None or not any(ingress.replica_states.values()):
                for loaded in self.loaded_versions.values():
                    loaded.stopping = True
                await self.host.delete(list(await self.host.own_applications()))
                await self.monitor.close()
                await asyncio.to_thread(self._store.clear)
                break
            await self.registry.next_change(0.1)
        self._replaced = True
        await self.monitor.close()
        self._transport.stop_listening()

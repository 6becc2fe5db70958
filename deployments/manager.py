"""The manager deployment: it starts the models, and publishes the routes to them.

Requests never pass through it, and it keeps nothing that a successor cannot find out again.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Iterator

from ray import serve

from deployments import applications, snapshot
from deployments.links.channel import Channel
from deployments.links.opening import Address, Listener
from deployments.loads import Load
from deployments.membership import Member, Presence
from deployments.model import Assignment
from deployments.placement import Cluster, place, wants_whole_gpus
from deployments.report import Progress, Row, failure_summary, table
from deployments.routes import Routes
from serve_app import log
from serve_app.errors import LoadError, describe
from serve_app.log import logger, printable
from serve_app.repository.config import CONFIG_FILE, ConfigError
from serve_app.repository.ensembles import plan_ensembles
from serve_app.repository.scan import ModelSource
from serve_app.repository.support import ignored_settings
from serve_app.settings import Settings
from serve_app.tasks import spawn
from serve_app.waits import WaitGraph

_POLL_S = 2  # How long a caller's wait for news lasts. The manager cannot stop during one.
_DIAGNOSE_PERIOD_S = 0.5
_ALIVE = ("NOT_STARTED", "DEPLOYING", "RUNNING", "UNHEALTHY")


class Manager:
    async def __init__(self, settings: Settings, deployment: str, quiet: bool) -> None:  # type: ignore[misc]
        """With `quiet`, a launcher fetches the start-up's progress and prints it."""
        log.configure(settings)
        self._settings = settings
        self._deployment = deployment
        self._quiet = quiet
        self._is_successor = self._stopping = False
        self._server = serve.get_replica_context().app_name
        self._loads: list[Load] = []
        self._members: dict[Channel, Member] = {}
        self._lines: list[tuple[int, str]] = []
        self._waits = WaitGraph(self._steps_of)
        self._fatal = ""
        self._revision = ""  # Empty until the start-up is over.
        self._changed = asyncio.Event()
        self._listener = Listener(self._member_joined)
        self._address = await self._listener.listen(settings.local_link)
        self._starting = spawn(self._start())

    # Calls from other replicas, and from the launcher.

    async def address(self) -> Address:
        return self._address

    async def routes(self, known_revision: str) -> Routes | None:
        """The routes once they differ from those known, or None after a while."""
        if self._revision in ("", known_revision):
            await self._wait_for_change(_POLL_S)
        if self._revision in ("", known_revision):
            return None
        present = list(self._members.values())
        routes = [load.route(present) for load in self._loads if load.config is not None]
        failed = [load.name for load in self._loads if load.failure]
        return Routes(self._revision, routes, failed, self._fatal)

    async def progress(self, seen: int) -> Progress:
        if len(self._lines) == seen and not self._revision:
            await self._wait_for_change(0.2)
        return Progress(self._lines[seen:], bool(self._revision), self._fatal)

    async def has_loaded(self, app: str) -> bool:
        return any(app in load.apps and load.config is not None for load in self._loads)

    async def find_cycle(self, caller: str, callee: str, waited_s: float) -> list[str]:
        now = time.monotonic()
        return self._waits.add(caller, callee, now - waited_s, now)

    def _steps_of(self, label: str) -> Iterator[str]:
        loaded = [load for load in self._loads if load.config is not None]
        highest = {load.name: load.version for load in loaded}  # Versions load in rising order.
        for load in loaded:
            if load.plan is not None and label == f"{load.name}:{load.version}":
                for step in load.plan.steps.values():
                    yield f"{step.model}:{step.version or highest[step.model]}"

    async def load_failed(self, app: str, reason: str) -> None:
        for load in self._loads:
            if app in load.apps and load.loading:
                load.failure = reason
                self._note_change()
            elif app in load.apps and not load.failure:
                logger.error("a new replica of %s failed to load: %s", printable(load.name), reason)

    def _member_joined(self, channel: Channel, member: Member) -> Presence:
        def left() -> None:
            del self._members[channel]
            if self._revision and not self._stopping:
                logger.warning("A replica of %s died or was stopped", printable(member.config.name))
            self._note_change()

        self._members[channel] = member
        self._note_change()
        return Presence(left)

    def _note_change(self) -> None:
        if self._revision:
            self._revision = uuid.uuid4().hex
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_for_change(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout_s)

    # The start-up.

    async def _start(self) -> None:
        try:
            await self._load_repository()
            rows = [Row(load.name, load.version, load.failure) for load in self._loads]
            self._say(logging.INFO, "Models:\n" + table(rows))
            if self._settings.exit_on_error and not self._is_successor:
                self._fatal = failure_summary(rows)
        except Exception as error:
            logger.debug("the start-up failed", exc_info=True)
            self._fatal = str(error) if isinstance(error, LoadError) else describe(error)
        if self._fatal and not self._quiet:
            logger.error("%s", self._fatal)
        self._revision = uuid.uuid4().hex
        self._note_change()
        wanted = {app for load in self._loads if load.config is not None for app in load.apps}
        await applications.delete(await self._own_applications() - wanted)

    async def _load_repository(self) -> None:
        known, self._is_successor = await asyncio.to_thread(
            snapshot.take_or_recall, self._server, self._deployment, self._settings
        )
        found, cluster = known.models, known.cluster
        if self._is_successor:
            self._quiet = False  # The launcher has stopped asking.
            logger.warning("The manager died; this one takes over its models")
        for warning in ignored_settings(self._settings):
            self._say(logging.WARNING, warning)
        self._say(logging.INFO, f"Loading {len(found)} model{'s' * (len(found) != 1)}")
        self._loads = [
            Load(n, failure=str(e)) for n, e in found.items() if isinstance(e, LoadError)
        ]
        sources = [source for source in found.values() if isinstance(source, ModelSource)]
        ensembles = [source for source in sources if source.is_ensemble]
        sources = [source for source in sources if not source.is_ensemble]
        # Which GPUs are left to share is known once Ray has handed out the whole ones.
        await self._load([source for source in sources if wants_whole_gpus(source)], cluster)
        whole = {app for load in self._loads for app in load.apps}
        cluster.taken = {gpu for m in self._members.values() if m.app in whole for gpu in m.gpus}
        await self._load([source for source in sources if not wants_whole_gpus(source)], cluster)
        self._add_ensembles(ensembles)

    def _add_ensembles(self, sources: list[ModelSource]) -> None:
        loaded = {(x.name, x.version or 0): x.config for x in self._loads if x.config is not None}
        plans = plan_ensembles(sources, loaded)
        for source in sources:
            self._warn(source)
            name, plan = source.config.name, plans[source.config.name]
            for version in source.versions:
                if isinstance(plan, LoadError):
                    self._loads.append(Load(name, version, failure=str(plan)))
                else:
                    self._loads.append(Load(name, version, source.labels, {}, plan, source.config))

    def _warn(self, source: ModelSource) -> None:
        for warning in source.warnings:
            self._say(logging.WARNING, printable(f"{source.config.name}: {warning}"))

    async def _load(self, sources: list[ModelSource], cluster: Cluster) -> None:
        statuses = await applications.statuses()
        running = [app for app, known in statuses.items() if known.status in _ALIVE]
        loads = [load for source in sources for load in self._plan(source, cluster, running)]
        self._loads += loads
        for load in loads:
            try:
                for app, assignment in load.apps.items():
                    if app not in running:
                        await applications.start(app, assignment)
            except Exception as error:
                load.failure = f"Ray Serve refused the model: {describe(error)}"
        await self._await_replicas(loads)

    def _plan(self, source: ModelSource, cluster: Cluster, running: list[str]) -> list[Load]:
        """A load for each version. It adopts an application of an earlier manager where it can."""
        name = source.config.name
        try:
            pools = place(source, cluster, self._settings)
        except ConfigError as error:
            return [Load(name, failure=str(error.located(source.directory / CONFIG_FILE)))]
        finally:
            self._warn(source)
        loads = [Load(name, version, source.labels) for version in source.versions]
        for load, version in zip(loads, source.versions, strict=True):
            for pool in pools:
                assignment = Assignment(source, version, pool, self._settings, self._server)
                stem = applications.stem(assignment)
                adopted = next((app for app in running if app.startswith(stem)), None)
                load.apps[adopted or applications.fresh_name(assignment)] = assignment
        return loads

    async def _await_replicas(self, loads: list[Load]) -> None:
        diagnosed = time.monotonic()
        while loads:
            statuses = None
            if time.monotonic() - diagnosed > _DIAGNOSE_PERIOD_S:
                statuses, diagnosed = await applications.statuses(), time.monotonic()
            for load in loads:
                if load.loading:
                    load.advance(list(self._members.values()))
                if load.loading and statuses is not None:
                    load.diagnose(statuses, self._settings.model_load_timeout_secs)
                if load.config is not None:
                    took = f"{time.monotonic() - load.started:.1f} s"
                    self._say(
                        logging.INFO, f"Loaded {printable(load.name)} {load.version} in {took}"
                    )
            if loads := [load for load in loads if load.loading]:
                await self._wait_for_change(_DIAGNOSE_PERIOD_S)

    def _say(self, level: int, text: str) -> None:
        self._lines.append((level, text))
        if not self._quiet:
            logger.log(level, "%s", text)

    # The end.

    async def _own_applications(self) -> set[str]:
        family = applications.family(self._server)
        return {app for app in await applications.statuses() if app.startswith(family)}

    async def __del__(self) -> None:
        """Remove the models with the application, but leave them to a successor on an update."""
        if not hasattr(self, "_starting") or self._stopping:
            return
        self._stopping = True
        self._starting.cancel()
        self._listener.close()
        while (
            own := (await applications.statuses()).get(self._server)
        ) and own.status == "DELETING":
            ingress = own.deployments.get("ingress")
            if ingress is None or not any(ingress.replica_states.values()):
                await applications.delete(await self._own_applications())
                await asyncio.to_thread(snapshot.forget, self._server)
                return
            await asyncio.sleep(0.1)

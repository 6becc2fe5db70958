"""Runs each load of a model version as Serve applications: model control's `Host` on Ray."""

import asyncio
import copy
import dataclasses
import logging
import time
import uuid
from collections.abc import Awaitable, Callable

from deployments import applications
from deployments.dialogue import Member, MemberSide, ReplicaSide
from deployments.model import Assignment
from deployments.placement import place, wants_whole_gpus
from deployments.resources import Cluster
from deployments.roster import Roster, ask_each
from deployments.runs import Run
from deployments.store import Store
from deployments.survey import lack, survey
from serve_app.control.loader import Say
from serve_app.control.upload import Upload
from serve_app.errors import Code, LoadError, RequestError, describe
from serve_app.log import printable
from serve_app.repository.config import ConfigError, ModelConfig
from serve_app.repository.source import ModelSource
from serve_app.settings import Settings
from serve_app.tasks import spawn

_DIAGNOSE_PERIOD_S = 1
_WHOLE_GPUS_WAIT_S = 30
_SLOW_TO_PLACE_S = 10
_STRAGGLERS_S = 0.5
_UNPLACED_DELETION_S = 3


class ClusterHost:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        roster: Roster,
        runs: dict[str, Run],
        publish: Callable[[], Awaitable[None]],
        say: Say,
    ) -> None:
        self._settings = settings
        self._store = store
        self._roster = roster
        self._runs = runs
        self._publish = publish
        self._say = say
        self.serve = applications.Serve()
        self._placing_whole_gpus: set[str] = set()

    def members(self, run: Run) -> list[Member]:
        return [each.member for each in self._roster.of(run.apps)]

    async def publish(self) -> None:
        await self._publish()

    # Starting.

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> tuple[str, ModelConfig]:
        id = uuid.uuid4().hex[:8]
        source = dataclasses.replace(source, config=copy.deepcopy(source.config), warnings=[])
        if wants_whole_gpus(source):
            self._placing_whole_gpus.add(id)
        try:
            run = self._runs[id] = self._place(id, source, version, await self._survey(id))
            if isinstance(source.folder, Upload):
                source.folder = await asyncio.to_thread(self._store.keep_upload, id, source.folder)
            for app, pool in run.apps.items():
                assignment = Assignment(source, version, pool, self._settings, self._store.server)
                try:
                    await self.serve.start(app, assignment)
                except Exception as error:
                    raise LoadError(f"Ray Serve refused the model: {describe(error)}") from None
            return id, await self._await_replicas(id, run, waiting)
        except BaseException:
            if id in self._runs:
                self._runs[id].stopping = True
                spawn(self.stop(id))
            raise
        finally:
            self._placing_whole_gpus.discard(id)

    async def _survey(self, id: str) -> Cluster:
        cluster = await asyncio.to_thread(survey, self._settings)
        # Which GPUs are left to share is known once Ray has handed out the whole ones.
        deadline = time.monotonic() + _WHOLE_GPUS_WAIT_S
        while cluster.gpu_names and self._placing_whole_gpus and time.monotonic() < deadline:
            if id in self._placing_whole_gpus:
                break
            await asyncio.sleep(0.1)
        for run in self._runs.values():
            for app, pool in run.apps.items() if not run.stopping else ():
                cluster.gpus_promised += pool.num_gpus * pool.least
                if pool.num_gpus >= 1:
                    cluster.taken |= {gpu for x in self._roster.of([app]) for gpu in x.member.gpus}
        return cluster

    def _place(self, id: str, source: ModelSource, version: int, cluster: Cluster) -> Run:
        try:
            pools = place(source, cluster, self._settings)
        except ConfigError as error:
            raise source.file.locate(error) from None
        finally:
            for warning in source.warnings:
                self._say(logging.WARNING, printable(f"{source.id}: {warning}"))
        name = source.id.name
        apps = {
            applications.name(self._store.server, name, version, f"{id}{index or ''}"): pool
            for index, pool in enumerate(pools)
        }
        return Run(name, apps, source.options, source.config.HasField("sequence_batching"))

    async def _await_replicas(
        self, id: str, run: Run, waiting: Callable[[str], None]
    ) -> ModelConfig:
        began = diagnosed = time.monotonic()
        while not run.is_complete(members := self.members(run)):
            placed = len(members) >= sum(max(1, pool.least) for pool in run.apps.values())
            if placed:
                self._placing_whole_gpus.discard(id)
                waiting("")
            if not run.failures and time.monotonic() - diagnosed > _DIAGNOSE_PERIOD_S:
                diagnosed = time.monotonic()
                if cause := await self.serve.failure_of(run.apps):
                    raise LoadError(run.cause or cause)
                if not placed:
                    waiting(await self._lack(run, slow=diagnosed - began > _SLOW_TO_PLACE_S))
            if run.failures:
                raise LoadError(run.cause)
            await self._roster.change(_DIAGNOSE_PERIOD_S / 2)
        run.has_served = True
        return next(member.config for member in members if member.config is not None)

    async def _lack(self, run: Run, slow: bool) -> str:
        most_gpus = max(pool.num_gpus for pool in run.apps.values())
        return await asyncio.to_thread(lack, run.options, most_gpus, slow)

    async def wake(self, id: str) -> None:
        run = self._runs.get(id)
        if run is None or run.stopping:
            raise RequestError("the model was unloaded", Code.UNAVAILABLE)
        failures, deadline = run.failures, time.monotonic() + self._settings.model_load_timeout_secs
        while not any(member.replica for member in self.members(run)):
            if run.stopping:
                cause = "it was unloaded"
            elif run.failures > failures:
                cause = "its replica failed to load; see the server's log"
            elif time.monotonic() > deadline:
                cause = f"it waited too long for {await self._lack(run, slow=True) or 'a replica'}"
            else:
                self.serve.wake(run.apps)
                await self._roster.change(_DIAGNOSE_PERIOD_S)
                continue
            raise RequestError(f"model {run.model!r} did not wake: {cause}", Code.UNAVAILABLE)

    # Stopping.

    async def sequences_ended(self, run: str) -> None:
        await ask_each(self._roster.followers, MemberSide.settled)
        for _ in range(2):  # A request that starts one may have been on its way.
            await asyncio.sleep(_STRAGGLERS_S)
            await ask_each(self._roster.of(self._runs[run].apps), ReplicaSide.sequences_ended)

    async def stop(self, run: str) -> None:
        """Serve would give the requests only so long, so they finish before it is told."""
        stopped = self._runs[run]
        if not stopped.stopping:
            await ask_each(self._roster.followers, MemberSide.settled)
            stopped.stopping = True
        await ask_each(self._roster.of(stopped.apps), ReplicaSide.callers_gone)
        await self.delete(list(stopped.apps))
        await asyncio.to_thread(self._store.drop_upload, run)
        self._runs.pop(run, None)

    async def delete(self, apps: list[str]) -> None:
        for app in apps:
            await self.serve.delete(app)
        # Serve keeps a replica that was never placed until its time to drain is over.
        deadline = time.monotonic() + _UNPLACED_DELETION_S
        while True:
            if present := self._roster.of(apps):
                deadline = time.monotonic() + _UNPLACED_DELETION_S
                await ask_each(present, ReplicaSide.abandon_load, timeout_s=0)
            elif time.monotonic() > deadline or not (await self.serve.statuses()).keys() & apps:
                return
            await self._roster.change(0.2)

    async def own_applications(self) -> dict[str, int]:
        """With the number of replicas that Serve has running."""
        return {
            app: applications.running_replicas(status)
            for app, status in (await self.serve.statuses()).items()
            if app.startswith(applications.family(self._store.server))
            and status.status != "DELETING"
        }

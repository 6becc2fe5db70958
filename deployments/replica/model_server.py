"""What a replica does: it loads one version of one model, and serves it over links."""

import asyncio
import os
from functools import partial
from pathlib import Path

from ray import serve

from deployments.discovery.assignment import ENVIRONMENT_VARIABLE, Assignment
from deployments.discovery.control_protocol import Activity, ManagerApi
from deployments.ray_transport import put_in_store
from deployments.replica import watchdog
from deployments.replica.replica_server import ReplicaServer
from serve_app.control.model_runner import ModelRunner, capacity, load
from serve_app.core import tensors
from serve_app.core.errors import LoadError, RequestError, describe
from serve_app.core.garbage import collect_garbage, keep_freed_memory
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.links.connection import Replica
from serve_app.links.sessions import Sessions
from serve_app.repository.environments.building import provide
from serve_app.repository.environments.entering import enter
from serve_app.scheduling.sequences import SequenceBatcher
from serve_app.telemetry.counts import ModelKey


class ModelServer(ReplicaServer):
    """Implements `ReplicaApi`."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._model: ModelRunner | None = None
        tensors.put_in_store = put_in_store
        super().__init__(assignment)

    async def start(self) -> None:
        assignment = self._assignment
        settings, source = assignment.settings, assignment.source
        context = serve.get_replica_context()
        try:
            await asyncio.sleep(await self.manager.call(ManagerApi.pause_before_loading))
            device = (await self.claim()).device
            await self._enter_environment(assignment)
            model = await load(source, assignment.version, device, settings, self)
        except Exception as error:
            cause = str(error) if isinstance(error, LoadError | RequestError) else describe(error)
            cause = cause.replace("on this node", f"on node {self.manager.member.host}")
            await self.manager.call(ManagerApi.load_failed, cause)
            raise LoadError(cause) from None

        if isinstance(model.servable, SequenceBatcher):
            model.servable.is_replacement = await self.manager.call(ManagerApi.has_served)
        scheduler = model.scheduler if model.servable is model.scheduler else None
        window = capacity(model.config, device)
        self._sessions = Sessions(model.servable, scheduler, window, self.busy_time)
        address = await self.transport.listen(self._sessions.accept, settings.local_link)
        self._model = model
        keep_freed_memory()
        spawn(collect_garbage(generation=1))  # A model may keep more than is quick to walk.
        if limit_s := source.options.execution_timeout_s:
            spawn(watchdog.exit_if_frozen(limit_s))
        replica = Replica(
            context.replica_tag,
            address,
            model.backend.has_readiness,
            self._sessions.window,
            gpus=await self.gpus_for_regions(),
        )
        self.manager.update(has_loaded=True, config=model.config, replica=replica, key=model.key)

    async def _enter_environment(self, assignment: Assignment) -> None:
        """Make the model's Python environment and enter it. A process older than it may exit.

        It comes through the `env_vars` of a `runtime_env`. Ray's `pip` field would copy the
        server's whole venv each time, and could not reach the wheels in a remote model's folder.
        """
        source = assignment.source
        if source.environment is None:
            return
        folder = Path(os.environ[ENVIRONMENT_VARIABLE])
        fetch = partial(source.files.localize, assignment.settings.model_cache, assignment.version)
        await asyncio.to_thread(provide, source.environment, folder, fetch, __name__)
        if not enter(source.environment, folder):
            logger.info("starting again, to import the environment's packages and not the server's")
            await self.manager.call(ManagerApi.restarting)
            os._exit(0)

    def pending(self) -> list[tuple[ModelKey, int]]:
        own = [(self._model.key, self._model.servable.pending)] if self._model else []
        return own + super().pending()

    def give_back_all(self) -> None:
        self._sessions.give_back_all()

    async def stop(self) -> None:
        if self._model is not None:
            await super().stop()

    async def drain_and_unload(self) -> None:
        assert self._model is not None
        await self._sessions.drain(self.data_plane.settings.exit_timeout_secs)
        self.transport.stop_listening()
        await self._model.unload(self.data_plane.settings)

    # Calls from the manager.

    async def sequences_ended(self) -> None:
        if self._model is not None:
            await self._model.sequences_ended()

    async def callers_gone(self) -> None:
        if self._model is not None:
            await self._sessions.callers_gone()

    async def activity(self) -> Activity:
        return self.activity_of(self._model)

    async def abandon_load(self) -> None:
        """Exit if the model is still loading, which Serve would wait for and cannot interrupt."""
        if self._model is None:
            os._exit(0)

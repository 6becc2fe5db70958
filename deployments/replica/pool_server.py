"""What a pool's replica does: it hosts the models that the manager names, and serves them."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

import ray
from ray import serve

from deployments.discovery.assignment import PoolAssignment
from deployments.discovery.control_protocol import Activity, ManagerApi
from deployments.discovery.execution_record import ExecutionRecord, RecordedExecutor
from deployments.replica.pool_sessions import PoolSessions
from deployments.replica.replica_server import ReplicaServer
from serve_app.config.model_config import ModelConfig
from serve_app.control.pools.pool import ModelPool
from serve_app.control.pools.pooled_model import PooledModel
from serve_app.control.pools.registration import Registration
from serve_app.core.errors import LoadError, RequestError
from serve_app.core.garbage import collect_garbage, keep_freed_memory
from serve_app.core.messages import Servable
from serve_app.core.tasks import spawn
from serve_app.links.connection import Replica
from serve_app.routing.route_table import EnsembleServable
from serve_app.routing.routes import Route
from serve_app.scheduling.job import Executor
from serve_app.telemetry.counts import ModelKey


class PoolServer(ReplicaServer):
    """Implements `PoolReplicaApi`, and is its pool's `PoolOwner`."""

    shares_process = True

    def __init__(self, assignment: PoolAssignment) -> None:
        super().__init__(assignment)
        self._pool = ModelPool(assignment.name, _budget(assignment), self)
        self._sessions = PoolSessions(self._pool, self.data_plane, self.busy_time)
        self._record = ExecutionRecord()
        self._may_load = asyncio.Event()
        self._others_serve = False
        self._loads = 0
        self.manager.update(execution_record=str(self._record.path))

    async def start(self) -> None:
        """The models load after this, since Serve would not replace a replica that died here."""
        await asyncio.sleep(await self.manager.call(ManagerApi.pause_before_loading))
        try:
            await self.claim()
        except RequestError as error:
            await self.manager.call(ManagerApi.load_failed, str(error))
            raise
        self._record.delete_those_of_the_dead()
        local_link = self.data_plane.settings.local_link
        address = await self.transport.listen(self._sessions.accept, local_link)
        keep_freed_memory()
        spawn(collect_garbage(generation=1))  # Before any model loads, or it could never be freed.
        tag, gpus = serve.get_replica_context().replica_tag, await self.gpus_for_regions()
        spawn(self._join(Replica(tag, address, True, 0, gpus=gpus)))

    async def _join(self, replica: Replica) -> None:
        """Load a predecessor's models. If no other replica serves, take requests meanwhile."""
        self._may_load.set()
        models = [model for model in self._pool.models.values() if not model.registration.on_demand]
        loads = (self._pool.prepare(model, needs_config=False) for model in models)
        loading = asyncio.gather(*loads, return_exceptions=True)
        if self._others_serve:
            await loading
        if not self._stopped:
            self.manager.update(has_loaded=True, replica=replica)
        await loading

    def give_back_all(self) -> None:
        self._sessions.give_back_all()

    async def drain_and_unload(self) -> None:
        await self._sessions.drain()
        self.transport.stop_listening()
        await self._pool.close()
        self._record.path.unlink(missing_ok=True)

    # Calls between models stay in this process where they can.

    def servable(self, load_id: str) -> Servable:
        info = self.replica_sets.infos[load_id]
        # A sequence's id decides its replica, for this caller as for any other.
        may_be_elsewhere = (
            info.policy.stateful and len(self.replica_sets.pools.get(info.pool, ())) > 1
        )
        if load_id in self._pool.models and not may_be_elsewhere:
            return self._pool.models[load_id]
        return super().servable(load_id)

    def run_elsewhere(self, ensemble: Route, behind: list[Route]) -> EnsembleServable | None:
        if any(load_id in self._pool.models for step in behind for load_id in step.load_ids):
            return None
        return super().run_elsewhere(ensemble, behind)

    # For the pool.

    @contextlib.contextmanager
    def while_loading(self, load_id: str) -> Iterator[None]:
        """Weights get pages of their own, so that these return to the system with the model."""
        place = self._record.begin(load_id.encode(), time.monotonic(), busy_share=0)
        self._loads += 1
        keep_freed_memory(False)
        try:
            yield
        finally:
            self._loads -= 1
            keep_freed_memory(not self._loads)
            self._record.end(place)

    def wrap_executor(self, load_id: str, executor: Executor) -> Executor:
        return RecordedExecutor(self._record, load_id, executor)

    def load_ended(self, model: PooledModel, completed: ModelConfig | None) -> None:
        outcome = (model.registration.load_id, model.failure, completed)
        spawn(self.manager.call(ManagerApi.pooled_load_ended, *outcome))

    def pending(self) -> list[tuple[ModelKey, int]]:
        return [*self._pool.pending(), *super().pending()]

    # Calls from the manager.

    async def set_models(
        self, models: list[Registration], set_aside: dict[str, str], others_serve: bool
    ) -> None:
        self._others_serve = others_serve
        for load_id in self._pool.models.keys() - {each.load_id for each in models}:
            spawn(self.remove_model(load_id))  # From a manager that died while it loaded.
        for registration in models:
            if registration.load_id not in self._pool.models:
                self._pool.register(registration).is_replacement = True
        for load_id, cause in set_aside.items():
            await self.set_model_aside(load_id, cause)

    async def add_model(self, registration: Registration, needs_config: bool) -> ModelConfig | None:
        model = self._pool.register(registration)
        try:
            await self._may_load.wait()
            return await self._pool.prepare(model, needs_config)
        except LoadError as error:
            cause = str(error).replace("on this node", f"on node {self.manager.member.host}")
            raise RequestError(cause) from None

    async def remove_model(self, load_id: str) -> None:
        self._sessions.forget(load_id)
        await self._pool.remove(load_id)

    async def set_model_aside(self, load_id: str, cause: str) -> None:
        if (model := self._pool.models.get(load_id)) is not None:
            model.refuse(cause)
            spawn(self._pool.set_aside(model, cause))

    async def model_sequences_ended(self, load_id: str) -> None:
        if (model := self._pool.models.get(load_id)) is not None:
            await model.sequences_ended()

    async def flush(self) -> list[ModelKey]:
        await super().flush()
        return [runner.key for runner in self._pool.runners()]

    async def activity(self) -> Activity:
        """Of the model with the oldest execution, among those with no timeout of their own."""
        began = {
            next(iter(running.values()))[0].started: runner
            for runner in self._pool.runners()
            if (running := runner.scheduler.executions.running)
            and not runner.scheduler.executions.timeout_s
        }
        return self.activity_of(began[min(began)] if began else None)

    async def callers_gone(self) -> None:
        """A pool is deleted only once it has no models."""

    async def abandon_load(self) -> None:
        """No load holds up its constructor."""


def _budget(assignment: PoolAssignment) -> int:
    """By default the replica's `memory`, or else its share of half of what Ray has on its node."""
    options, spec = assignment.options, assignment.spec
    if given := options.max_resident_bytes or options.ray_actor_options.memory:
        return int(given)
    node = ray.get_runtime_context().get_node_id()
    memory = next(each["Resources"]["memory"] for each in ray.nodes() if each["NodeID"] == node)
    return int(memory / 2 / min(len(spec.replica_specs), options.max_replicas_per_node or 4))

"""Where a replica's streams lead: each to one of its models, or to one ensemble of them."""

import pickle

from deployments.discovery.control_protocol import WholeEnsemble
from serve_app.control.model_runner import capacity
from serve_app.control.pools.pool import ModelPool
from serve_app.core.errors import Code
from serve_app.core.messages import Request, Respond, Servable, failure
from serve_app.links.sessions import BusyTime, Callers, Sessions
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.route_table import RouteTable


class _Unloaded:
    """Stands in for a model that a caller with old routes asks for."""

    ready = False

    async def probe(self) -> bool:
        return False

    def submit(self, request: Request, respond: Respond) -> None:
        respond(failure("the model was unloaded", Code.UNAVAILABLE))


class PoolSessions:
    def __init__(self, pool: ModelPool, plane: DataPlane, busy_time: BusyTime) -> None:
        self.callers = Callers(self._sessions_for)
        self._pool = pool
        self._plane = plane
        self._busy_time = busy_time
        self._by_load_id: dict[str, Sessions] = {}

    def _sessions_for(self, greeting: bytes) -> Sessions:
        target: str | WholeEnsemble = pickle.loads(greeting)
        if isinstance(target, WholeEnsemble):
            ensemble = RouteTable(self._plane, self._servable).build_apart(*target)
            return Sessions(ensemble, None, 0, self._busy_time)
        return self._sessions_of(target)

    def _servable(self, load_id: str) -> Servable:
        return self._pool.models.get(load_id) or _Unloaded()

    def _sessions_of(self, load_id: str) -> Sessions:
        if (model := self._pool.models.get(load_id)) is None:
            return Sessions(_Unloaded(), None, 0, self._busy_time)
        if load_id not in self._by_load_id:
            config = model.runner.config if model.runner else model.registration.source().config
            scheduler = None if config.HasField("sequence_batching") else model
            window = capacity(config, model.registration.device)
            self._by_load_id[load_id] = Sessions(model, scheduler, window, self._busy_time)
        return self._by_load_id[load_id]

    def forget(self, load_id: str) -> None:
        self._by_load_id.pop(load_id, None)

    def give_back_all(self) -> None:
        """The process is about to exit: callers are to send what has not started elsewhere."""
        self.callers.announce_draining()
        for sessions in self._by_load_id.values():
            sessions.give_back_all()

"""A pool replica's end of its channels. Each stream leads to one model, or to one ensemble."""

import pickle

from deployments.discovery.control_protocol import WholeEnsemble
from serve_app.control.model_runner import capacity
from serve_app.control.pools.pool import ModelPool
from serve_app.core.errors import Code
from serve_app.core.messages import Request, Respond, Servable, failure
from serve_app.core.tasks import Notifier
from serve_app.links.channel import Channel, MessageHandler
from serve_app.links.multiplexer import Multiplexer, Stream
from serve_app.links.sessions import BusyTime, Sessions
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
        self._pool = pool
        self._plane = plane
        self._busy_time = busy_time
        self._by_load_id: dict[str, Sessions] = {}
        self._channels: set[Multiplexer] = set()
        self._changed = Notifier()
        self._draining = False

    def accept(self, channel: Channel, greeting: object) -> Multiplexer:
        multiplexer = Multiplexer(self._channel_closed, self._accept_stream)
        multiplexer.channel = channel
        self._channels.add(multiplexer)
        if self._draining:
            multiplexer.announce_draining()
        return multiplexer

    def _channel_closed(self, multiplexer: Multiplexer) -> None:
        self._channels.discard(multiplexer)
        self._changed.notify()

    def _accept_stream(self, stream: Stream, greeting: bytes) -> MessageHandler:
        target: str | WholeEnsemble = pickle.loads(greeting)
        if isinstance(target, WholeEnsemble):
            ensemble = RouteTable(self._plane, self._servable).build_apart(*target)
            return Sessions(ensemble, None, 0, self._busy_time).accept(stream, None)
        return self._sessions_of(target).accept(stream, None)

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
        self._announce_draining()
        for sessions in self._by_load_id.values():
            sessions.give_back_all()

    def _announce_draining(self) -> None:
        self._draining = True
        for multiplexer in self._channels:
            multiplexer.announce_draining()

    async def drain(self) -> None:
        """Serve until every caller has closed, since only it knows that nothing is on the way."""
        self._announce_draining()
        await self._changed.wait_until(lambda: not self._channels)

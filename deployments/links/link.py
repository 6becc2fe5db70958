"""A model version as its callers see it: a servable that spreads requests over the replicas."""

import asyncio
from collections.abc import Mapping

from deployments.links.connection import Connection
from deployments.links.opening import Address
from serve_app.errors import Code
from serve_app.messages import Request, Respond, failure

_REDIAL_S = 3


class Link:
    def __init__(self, model: str) -> None:
        self._model = model
        self._replicas: Mapping[str, Address] = {}
        self._connections: dict[str, Connection] = {}

    def set_replicas(self, replicas: Mapping[str, Address]) -> None:
        before, self._replicas = self._replicas, replicas
        for replica, connection in list(self._connections.items()):
            if replica not in replicas:
                connection.retire()
        for replica in replicas.keys() - before.keys():
            self._connect(replica)

    def _connect(self, replica: str) -> None:
        if replica not in self._replicas or replica in self._connections:
            return

        def retired() -> None:
            del self._connections[replica]
            # If the replica is gone, the routes will say so by then.
            asyncio.get_running_loop().call_later(_REDIAL_S, self._connect, replica)

        connection = Connection(self._model, self._replicas[replica], retired)
        # Of equally busy replicas the first is chosen, so those on this node go first.
        self._connections = dict(
            sorted(
                (self._connections | {replica: connection}).items(),
                key=lambda item: not item[1].address.is_local,
            )
        )

    @property
    def ready(self) -> bool:
        return bool(self._connections)

    def submit(self, request: Request, respond: Respond) -> None:
        connection = None
        for candidate in self._connections.values():
            if connection is None or len(candidate.calls) < len(connection.calls):
                connection = candidate
        if connection is None:
            message = f"model {self._model!r} has no running replica"
            respond(failure(message, Code.UNAVAILABLE))
        else:
            connection.submit(request, respond)

"""The deployment of a pool. It passes Serve's calls on to a server on its own loop."""

from ray import serve

from deployments import ray_compat
from deployments.discovery.assignment import Assignment
from deployments.replica.replica_server import ReplicaServer
from serve_app.core import log
from serve_app.core.model_process import allow_signal_handlers
from serve_app.core.tasks import on_loop
from serve_app.links.channel import flush_channels
from serve_app.scheduling.shared_loop import SharedLoop

if ray_compat.is_importing_for_a_worker():
    allow_signal_handlers()


def new_loop() -> SharedLoop:
    """A loop that models' threads can run, which Serve's own is not."""
    loop = SharedLoop()
    loop.before_leaving = flush_channels
    return loop


class ModelReplica:
    async def __init__(self, assignment: Assignment) -> None:  # type: ignore[misc]
        log.source = f"[{serve.get_replica_context().deployment}] "
        self._loop = new_loop()
        await on_loop(self._loop, self._start(assignment))

    async def _start(self, assignment: Assignment) -> None:
        self._server = ReplicaServer(assignment)
        await self._server.start()

    async def wake(self) -> None:
        """The manager calls this only to make Serve start a replica."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return await on_loop(self._loop, self._server.autoscaling_stats())

    async def __del__(self) -> None:
        await on_loop(self._loop, self._server.stop())

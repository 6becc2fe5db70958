"""The deployment of a pool. It passes Serve's calls on to a server on its own loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from deployments import ray_compat
from deployments.discovery.assignment import Assignment
from deployments.replica.replica_server import ReplicaServer
from serve_app.core.model_process import allow_signal_handlers
from serve_app.links.channel import flush_channels
from serve_app.scheduling.shared_loop import SharedLoop

T = TypeVar("T")

if ray_compat.is_importing_for_a_worker():
    allow_signal_handlers()


class ModelReplica:
    async def __init__(self, assignment: Assignment) -> None:  # type: ignore[misc]
        self._loop = SharedLoop()
        self._loop.before_leaving = flush_channels
        await self._on_loop(self._start(assignment))

    async def _start(self, assignment: Assignment) -> None:
        self._server = ReplicaServer(assignment)
        await self._server.start()

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def wake(self) -> None:
        """The manager calls this only to make Serve start a replica."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return await self._on_loop(self._server.autoscaling_stats())

    async def __del__(self) -> None:
        await self._on_loop(self._server.stop())

"""How the manager knows which replicas serve: each holds a channel to it for as long as it does.

So a death is noticed at once, and a new manager learns everything from the replicas themselves.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.links.channel import Channel
from deployments.links.link import Replica
from deployments.links.opening import dial
from serve_app.log import logger
from serve_app.repository.config import ModelConfig
from serve_app.tasks import spawn

_RETRY_S = 0.2


@dataclass(frozen=True)
class Member:
    """A replica that has loaded its model."""

    app: str
    rank: int
    replica: Replica
    config: ModelConfig
    """As its backend completed it."""
    gpus: list[str]
    """Those that Ray gave it."""


@dataclass
class Presence:
    """A party to a channel on which nothing is said."""

    channel_closed: Callable[[], None]
    watchful: bool = True

    def message_received(self, message: object, references: object) -> None:
        pass


class Membership:
    """The replica's side."""

    def __init__(self, manager: DeploymentHandle[Any], member: Member) -> None:
        self._channel: Channel | None = None
        self._staying = spawn(self._stay(manager, member))

    async def _stay(self, manager: DeploymentHandle[Any], member: Member) -> None:
        while True:
            try:
                address = await manager.address.remote()
            except Exception as error:
                logger.debug("the manager did not answer: %s", error)
            else:
                closed = asyncio.Event()
                self._channel = dial(address, Presence(closed.set), member)
                await closed.wait()
            await asyncio.sleep(_RETRY_S)

    def leave(self) -> None:
        self._staying.cancel()
        if self._channel is not None:
            self._channel.close()

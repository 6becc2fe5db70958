"""Where models run: in this process, or on a cluster."""

from collections.abc import Callable
from typing import Protocol

from serve_app.config.model_config import ModelConfig
from serve_app.repository.source import ModelSource


class Host(Protocol):
    """A run is one load of one version. Its name is never used again."""

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> tuple[str, ModelConfig]:
        """The run and its completed config. It tells `waiting` what it lacks, or "" for nothing.

        If this raises LoadError or is cancelled, it leaves nothing running.
        """

    async def publish(self) -> None:
        """Returns when every caller has the catalog's routes."""

    async def sequences_ended(self, load_id: str) -> None:
        """Waits until a run on which no more sequences start has none left."""

    async def stop(self, load_id: str) -> None:
        """End a run that is in no route, after the requests that it has."""

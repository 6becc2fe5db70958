"""Where models run: in this process, or on a cluster."""

from collections.abc import Callable
from typing import Protocol

from serve_app.config.model_config import ModelConfig
from serve_app.repository.source import ModelSource


class Host(Protocol):
    """Starts and stops loaded versions. Each is named by a `load_id` that is never used again."""

    async def start(
        self, source: ModelSource, version: int, waiting: Callable[[str], None], needs_config: bool
    ) -> tuple[str, ModelConfig | None]:
        """Load a version, and return its `load_id` and completed config.

        Unless the caller `needs_config`, a model that loads on demand is not loaded only for that.
        It calls `waiting` with what it is waiting for, or with "" once that is nothing.
        If this raises LoadError or is cancelled, it leaves nothing running.
        """

    async def config_of(self, load_id: str, asker: str) -> ModelConfig:
        """Load a version as a request from that process would, and give its config.

        Raises RequestError.
        """

    async def rescale(
        self, load_id: str, source: ModelSource, version: int, waiting: Callable[[str], None]
    ) -> bool:
        """Give a loaded version the `num_replicas` of `source`, or say that it must load anew.

        If this raises LoadError or is cancelled, the number stays as it was.
        """

    def why_down(self, load_id: str) -> str:
        """Why a loaded version cannot serve, as when it can get no replica; or nothing."""

    async def publish(self) -> None:
        """Send the catalog's routes to every caller, and return once they all have them."""

    async def sequences_ended(self, load_id: str) -> None:
        """Wait until a loaded version that starts no more sequences has none left."""

    async def stop(self, load_id: str) -> None:
        """Stop a loaded version that is in no route, once it has answered its requests."""

"""The server as one key may see and change it."""

from typing import Any

from serve_app.config.live_settings import SettingsChange
from serve_app.core.errors import Code, RequestError, quote
from serve_app.frontends.keys.key_store import WRONG_KEY, KeyHolder
from serve_app.repository.load_override import LoadOverride
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.management import IndexEntry, TelemetrySnapshot
from serve_app.routing.served_model import ServedModel

_LONGEST_NAME = 1024


class OpenPlane:
    """Stands in for the data plane where no key is needed. It tells health, and no model's name."""

    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        self.control: Any = None
        self.settings, self.tracer = plane.settings, plane.tracer
        self.control_order, self.changed = plane.control_order, plane.changed

    @property
    def ready(self) -> bool:
        return self._plane.ready

    @property
    def draining(self) -> bool:
        return self._plane.draining

    @property
    def stopping(self) -> bool:
        return self._plane.stopping

    def unready(self) -> frozenset[str]:
        return frozenset()

    async def is_ready(self, name: str, version: str = "") -> bool:
        return await self._plane.is_ready(name, version)


class ScopedPlane(OpenPlane):
    """Stands in for the data plane, its model control and its monitoring."""

    def __init__(self, plane: DataPlane, holder: KeyHolder) -> None:
        super().__init__(plane)
        self._holder = holder
        self.control = self.monitoring = self

    def _refuse(self, cause: str) -> RequestError:
        self._holder.count("forbidden")
        return RequestError(cause, Code.FORBIDDEN)

    def _sees(self, name: str) -> bool:
        return len(name) <= _LONGEST_NAME and self._holder.allows(name)

    def _check(self, name: str) -> None:
        """The answer is the same whether the model exists or not."""
        if not self._sees(name):
            raise self._refuse(f"the API key has no access to model {quote(name)}")

    def require_admin(self) -> None:
        if not self._holder.key.admin:
            raise self._refuse("this needs an API key with admin: true")

    @property
    def models(self) -> list[ServedModel]:
        return [model for model in self._plane.models if self._sees(model.name)]

    def has(self, name: str) -> bool:
        return self._sees(name) and self._plane.has(name)

    def versions(self, name: str) -> dict[str, ServedModel]:
        self._check(name)
        return self._plane.versions(name)

    def find(self, name: str, version: str = "") -> ServedModel:
        self._check(name)
        return self._plane.find(name, version)

    def route(self, name: str, version: str = "") -> ServedModel:
        self._check(name)
        return self._plane.route(name, version)

    async def index(self, ready_only: bool) -> list[IndexEntry]:
        return [row for row in await self._plane.control.index(ready_only) if self._sees(row.name)]

    async def load(self, name: str, override: LoadOverride | None) -> None:
        self.require_admin()
        self._check(name)
        await self._plane.control.load(name, override)

    async def unload(self, name: str, dependents: bool) -> None:
        self.require_admin()
        self._check(name)
        await self._plane.control.unload(name, dependents)

    async def snapshot(self, machines: bool) -> TelemetrySnapshot:
        return await self._plane.monitoring.snapshot(machines)

    async def change(self, change: SettingsChange) -> None:
        self.require_admin()
        await self._plane.monitoring.change(change)

    def admit_on_stream(self) -> None:
        """A gRPC stream shows its key once, and each of its requests counts."""
        if self._holder.is_revoked:
            raise self._refuse(WRONG_KEY)
        if self._holder.admit():
            raise RequestError(self._holder.too_many, Code.RATE_LIMITED)

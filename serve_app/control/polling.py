"""Polling for changed models: all repositories in poll mode, or else the `followed_roots`."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from serve_app.config.settings import Settings
from serve_app.control.catalog import Catalog
from serve_app.control.digests import Candidates, digest, with_digests
from serve_app.control.loader import Loader, Log
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import Tasks
from serve_app.repository.formats.other_servers import followed_roots
from serve_app.repository.scan import Repositories

_MAX_RETRY_DELAY_S = 600
_FOLLOWING_PERIOD_S = 1


def period_s(settings: Settings) -> float:
    """The seconds between scans. 0 if there is nothing to poll."""
    if settings.polls:
        return settings.repository_poll_secs
    if not followed_roots(settings):
        return 0
    is_given = "repository_poll_secs" in settings.model_fields_set
    return max(settings.repository_poll_secs, 0) if is_given else _FOLLOWING_PERIOD_S


@dataclass
class _Attempt:
    """The last load of a model."""

    files: str
    failures: int = 0
    cause: str = ""
    retry_at: float = float("inf")


@dataclass
class Poller:
    """Loads and unloads models as files change, once two scans agree: never during a copy."""

    settings: Settings
    catalog: Catalog
    loader: Loader
    tasks: Tasks
    log: Log
    _attempts: dict[ModelId, _Attempt] = field(default_factory=dict)

    async def note_files(self) -> dict[ModelId, str]:
        """Scan before the start-up reads the models, for `note_start_up`."""
        return await asyncio.to_thread(self._scan)

    def note_start_up(self, files: dict[ModelId, str], loaded: Iterable[ModelId]) -> None:
        """Spare the first poll from reading again what has not changed since `note_files`."""
        self._attempts |= {id: _Attempt(files[id]) for id in loaded if id in files}

    async def run(self) -> None:
        before, last_error = None, ""
        while True:
            try:
                now = await asyncio.to_thread(self._scan)
            except LoadError as error:
                if last_error != str(error):
                    self.log(logging.ERROR, f"{error}; the models stay as they are")
                before, last_error = None, str(error)
            else:
                if before is not None:
                    self._apply_changes(before, now)
                before, last_error = now, ""
            await asyncio.sleep(period_s(self.settings))

    def _scan(self) -> dict[ModelId, str]:
        roots = None if self.settings.polls else followed_roots(self.settings)
        repositories = Repositories(self.settings, roots)
        files = {}
        for id in repositories.homes:
            try:
                files[id] = digest(sorted(repositories.folder(id).stamps().items()))
            except (LoadError, OSError) as error:
                files[id] = str(error)
        return files

    def _apply_changes(self, before: dict[ModelId, str], now: dict[ModelId, str]) -> None:
        due = []
        for id, files in now.items():
            last = self._attempts.get(id)
            if before.get(id) != files or self.loader.is_busy(id) or not self._may_load(id):
                continue
            if last is None or last.files != files:
                self._attempts[id] = _Attempt(files)
                due.append(id)
            elif time.monotonic() >= last.retry_at:
                last.retry_at = float("inf")
                due.append(id)
        if due:
            self.tasks.spawn(self._load({id: self._attempts[id] for id in due}))
        known = (id for id, e in self.catalog.entries.items() if e.loaded or e.requested)
        gone = [id for id in known if id not in now and id not in before and self._follows(id)]
        if gone:
            for id in gone:
                self._attempts.pop(id, None)
            self.tasks.spawn(self._unload(gone))

    def _may_load(self, id: ModelId) -> bool:
        """Whether polling may load a model. In explicit mode, clients choose models and configs."""
        if self.settings.model_control_mode != "explicit":
            return True
        entry = self.catalog.entries.get(id)
        return entry is not None and entry.loaded is not None and not entry.loaded.overridden

    def _follows(self, id: ModelId) -> bool:
        """Whether a scan would have seen the model, were it still there."""
        if self.settings.polls:
            return True
        if (loaded := self.catalog.entry(id).loaded) is None:
            return id in self._attempts
        return any(loaded.root == root.location for root in followed_roots(self.settings))

    def _read(self, ids: list[ModelId]) -> Candidates:
        """Read models from every repository, since an unpolled one may have the same name."""
        try:
            return with_digests(Repositories(self.settings).read(ids), self.settings)
        except LoadError as error:
            return dict.fromkeys(ids, error)

    async def _unload(self, gone: list[ModelId]) -> None:
        with self.loader.order.ticket() as ticket:
            await self.loader.unload(ticket, gone)

    async def _load(self, due: dict[ModelId, _Attempt]) -> None:
        order = self.loader.order
        with order.ticket() as ticket:
            found = await asyncio.to_thread(self._read, list(due))
            order.note_found(ticket, found)
            await order.earlier_calls(ticket, found)
            found = {id: it for id, it in found.items() if self._may_load(id)}
            if self.settings.model_control_mode != "explicit":
                for id in filter(ticket.may_load, found):
                    self.catalog.entry(id).requested = self.catalog.entry(id).required = True
            failures = await self.loader.load(ticket, found, needs_configs=False)
        for id, cause in failures.items():
            attempt = due[id]
            attempt.failures = min(attempt.failures + 1, 16)
            delay_s = min(period_s(self.settings) * 2**attempt.failures, _MAX_RETRY_DELAY_S)
            attempt.retry_at = time.monotonic() + delay_s
            if cause != attempt.cause:
                attempt.cause = cause
                self.log(logging.ERROR, f"{id} failed to load: {cause}")

"""Poll mode: following the repositories' files."""

import asyncio
import logging
import time
from dataclasses import dataclass

from serve_app.control.catalog import Catalog
from serve_app.control.digests import digest, with_digests
from serve_app.control.loader import Loader, Say
from serve_app.errors import LoadError
from serve_app.repository.model_id import ModelId
from serve_app.repository.scan import Repositories
from serve_app.settings import Settings
from serve_app.tasks import Tasks

_MAX_RETRY_DELAY_S = 600


@dataclass
class _Attempt:
    """The last load of a model."""

    files: str
    failures: int = 0
    cause: str = ""
    retry_at: float = float("inf")


class Poller:
    """It acts only on what two looks in a row agree on, so never on a copy in progress."""

    def __init__(
        self, settings: Settings, catalog: Catalog, loader: Loader, tasks: Tasks, say: Say
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._loader = loader
        self._tasks = tasks
        self._say = say
        self._attempts: dict[ModelId, _Attempt] = {}

    async def run(self) -> None:
        before, trouble = None, ""
        while True:
            try:
                repositories, now = await asyncio.to_thread(self._look)
            except LoadError as error:
                if trouble != str(error):
                    self._say(logging.ERROR, f"{error}; the models stay as they are")
                before, trouble = None, str(error)
            else:
                if before is not None:
                    self._act(repositories, before, now)
                before, trouble = now, ""
            await asyncio.sleep(self._settings.repository_poll_secs)

    def _look(self) -> tuple[Repositories, dict[ModelId, str]]:
        repositories, files = Repositories(self._settings), {}
        for id in repositories.homes:
            try:
                files[id] = digest(sorted(repositories.folder(id).stamps().items()))
            except (LoadError, OSError) as error:
                files[id] = str(error)
        return repositories, files

    def _act(
        self, repositories: Repositories, before: dict[ModelId, str], now: dict[ModelId, str]
    ) -> None:
        due = []
        for id, files in now.items():
            last = self._attempts.get(id)
            if before.get(id) != files or self._loader.is_busy(id):
                continue
            if last is None or last.files != files:
                self._attempts[id] = _Attempt(files)
                due.append(id)
            elif time.monotonic() >= last.retry_at:
                last.retry_at = float("inf")
                due.append(id)
        if due:
            self._tasks.spawn(self._load(repositories, {id: self._attempts[id] for id in due}))
        known = (id for id, entry in self._catalog.entries.items() if entry.loaded or entry.asked)
        if gone := [id for id in known if id not in now and id not in before]:
            for id in gone:
                self._attempts.pop(id, None)
            self._tasks.spawn(self._loader.unload(gone))

    async def _load(self, repositories: Repositories, due: dict[ModelId, _Attempt]) -> None:
        settings = self._settings
        found = await asyncio.to_thread(lambda: with_digests(repositories.read(due), settings))
        for id in found:
            self._catalog.entry(id).asked = self._catalog.entry(id).required = True
        for id, cause in (await self._loader.load(found)).items():
            attempt = due[id]
            attempt.failures = min(attempt.failures + 1, 16)
            delay_s = min(settings.repository_poll_secs * 2**attempt.failures, _MAX_RETRY_DELAY_S)
            attempt.retry_at = time.monotonic() + delay_s
            if cause != attempt.cause:
                attempt.cause = cause
                self._say(logging.ERROR, f"{id} failed to load: {cause}")

"""Taking replaced runs out of service without losing a request or a sequence."""

from serve_app.control.catalog import UNLOADED, Catalog, Loaded, Version
from serve_app.control.host import Host
from serve_app.repository.model_id import ModelId
from serve_app.tasks import Tasks


class Retirer:
    def __init__(self, catalog: Catalog, host: Host) -> None:
        self._catalog = catalog
        self._host = host
        self.tasks = Tasks()

    async def switch(self, replaced: dict[ModelId, Loaded]) -> None:
        """Publish the catalog, in which these are no more. Their runs end in the background."""
        heirs = [heir for id, old in replaced.items() for heir in self._bequeath(id, old)]
        for id, old in replaced.items():
            entry = self._catalog.entry(id)
            for number in old.digests.keys() - (entry.loaded.digests if entry.loaded else ()):
                running = number in old.versions
                entry.others[number] = ("UNLOADING", "") if running else ("UNAVAILABLE", UNLOADED)
        await self._host.publish()
        if heirs:
            # Only now: a sequence that one caller starts on the new run may go on through another.
            for heir in heirs:
                heir.takes_new = True
            await self._host.publish()
        for id, old in replaced.items():
            for number, version in old.versions.items():
                if version.run not in self._current(id):
                    self.tasks.spawn(self._retire(id, number, version.run))

    def resume(self) -> None:
        """Go on from where a predecessor left the catalog."""
        for id, entry in self._catalog.entries.items():
            for number, (state, _) in entry.others.items():
                if state != "UNAVAILABLE":
                    entry.others[number] = ("UNAVAILABLE", UNLOADED)
            for version in self._versions(id):
                version.takes_new = True
                for run in version.earlier:
                    self.tasks.spawn(self._retire(id, None, run))

    def stop(self, run: str) -> None:
        self.tasks.spawn(self._host.stop(run))

    def _versions(self, id: ModelId) -> list[Version]:
        loaded = self._catalog.entry(id).loaded
        return list(loaded.versions.values()) if loaded else []

    def _current(self, id: ModelId) -> set[str]:
        return {version.run for version in self._versions(id)}

    def _bequeath(self, id: ModelId, old: Loaded) -> list[Version]:
        """Open sequences stay within reach of the version that their clients will now address."""
        new, heirs = self._catalog.entry(id).loaded, []
        if new is None or not new.versions:
            return []
        for number, gone in sorted(old.versions.items(), reverse=True):
            by_default = max(new.versions) if number == max(old.versions) else -1
            heir = new.versions.get(number) or new.versions.get(by_default)
            if heir is None or gone.run in self._current(id):
                continue
            if all(each.config.HasField("sequence_batching") for each in (gone, heir)):
                heir.earlier += (gone.run, *gone.earlier)
                heir.takes_new = heir.run in old.runs
                heirs.append(heir)
        return heirs

    async def _retire(self, id: ModelId, number: int | None, run: str) -> None:
        if any(run in version.earlier for version in self._versions(id)):
            await self._host.sequences_ended(run)
            for version in self._versions(id):
                version.earlier = tuple(each for each in version.earlier if each != run)
            await self._host.publish()
        await self._host.stop(run)
        others = self._catalog.entry(id).others
        if others.get(number) == ("UNLOADING", ""):
            others[number] = ("UNAVAILABLE", UNLOADED)

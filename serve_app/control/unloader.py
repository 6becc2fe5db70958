"""Taking replaced runs out of service without losing a request or a sequence."""

from serve_app.control.catalog import UNLOADED, Catalog, LoadedModel, VersionEntry
from serve_app.control.host import Host
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import Tasks


class Unloader:
    def __init__(self, catalog: Catalog, host: Host) -> None:
        self._catalog = catalog
        self._host = host
        self.tasks = Tasks()

    async def switch(self, replaced: dict[ModelId, LoadedModel]) -> None:
        """Publish the catalog, in which these are no more. Their runs end in the background."""
        successors = [
            successor
            for id, old in replaced.items()
            for successor in self._hand_over_sequences(id, old)
        ]
        for id, old in replaced.items():
            entry = self._catalog.entry(id)
            for number in old.digests.keys() - (entry.loaded.digests if entry.loaded else ()):
                running = number in old.versions
                entry.others[number] = ("UNLOADING", "") if running else ("UNAVAILABLE", UNLOADED)
        await self._host.publish()
        if successors:
            # Only now: a sequence that one caller starts on the new run may go on through another.
            for successor in successors:
                successor.takes_new = True
            await self._host.publish()
        for id, old in replaced.items():
            for number, version in old.versions.items():
                if version.load_id not in self._current(id):
                    self.tasks.spawn(self._retire(id, number, version.load_id))

    def resume(self) -> None:
        """Go on from where a predecessor left the catalog."""
        for id, entry in self._catalog.entries.items():
            for number, (state, _) in entry.others.items():
                if state != "UNAVAILABLE":
                    entry.others[number] = ("UNAVAILABLE", UNLOADED)
            for version in self._versions(id):
                version.takes_new = True
                for load_id in version.earlier:
                    self.tasks.spawn(self._retire(id, None, load_id))

    def stop(self, load_id: str) -> None:
        self.tasks.spawn(self._host.stop(load_id))

    def _versions(self, id: ModelId) -> list[VersionEntry]:
        loaded = self._catalog.entry(id).loaded
        return list(loaded.versions.values()) if loaded else []

    def _current(self, id: ModelId) -> set[str]:
        return {version.load_id for version in self._versions(id)}

    def _hand_over_sequences(self, id: ModelId, old: LoadedModel) -> list[VersionEntry]:
        """Open sequences stay within reach of the version that their clients will now address."""
        new, successors = self._catalog.entry(id).loaded, []
        if new is None or not new.versions:
            return []
        for number, gone in sorted(old.versions.items(), reverse=True):
            by_default = max(new.versions) if number == max(old.versions) else -1
            successor = new.versions.get(number) or new.versions.get(by_default)
            if successor is None or gone.load_id in self._current(id):
                continue
            if all(each.config.HasField("sequence_batching") for each in (gone, successor)):
                successor.earlier += (gone.load_id, *gone.earlier)
                successor.takes_new = successor.load_id in old.load_ids
                successors.append(successor)
        return successors

    async def _retire(self, id: ModelId, number: int | None, load_id: str) -> None:
        if any(load_id in version.earlier for version in self._versions(id)):
            await self._host.sequences_ended(load_id)
            for version in self._versions(id):
                version.earlier = tuple(each for each in version.earlier if each != load_id)
            await self._host.publish()
        await self._host.stop(load_id)
        others = self._catalog.entry(id).others
        if others.get(number) == ("UNLOADING", ""):
            others[number] = ("UNAVAILABLE", UNLOADED)

"""Stopping replaced loaded versions without losing a request or a sequence."""

from serve_app.control.catalog import Catalog, LoadedModel, VersionEntry
from serve_app.control.host import Host
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import Tasks
from serve_app.routing.management import UNLOADED


class Unloader:
    def __init__(self, catalog: Catalog, host: Host) -> None:
        self._catalog = catalog
        self._host = host
        self.tasks = Tasks()

    async def switch(self, replaced: dict[ModelId, LoadedModel]) -> None:
        """Publish the catalog's new routes, then stop the `replaced` models in the background."""
        successors = []
        for id, old in replaced.items():
            successors += self._hand_over_sequences(id, old)
            entry = self._catalog.entry(id)
            for number in old.digests.keys() - (entry.loaded.digests if entry.loaded else ()):
                if number in old.versions:
                    entry.non_serving[number] = ("UNLOADING", "")
                else:
                    entry.non_serving[number] = ("UNAVAILABLE", UNLOADED)
        await self._host.publish()
        if successors:
            # New sequences wait until every caller knows the successor, since a sequence that
            # one caller starts may go on through another.
            for successor in successors:
                successor.starts_sequences = True
            for id in replaced:
                self._catalog.entry(id)  # Or the change would not be published.
            await self._host.publish()
        for id, old in replaced.items():
            for number, version in old.versions.items():
                if version.load_id not in self._current_load_ids(id):
                    self.tasks.spawn(self._retire(id, number, version.load_id))

    def resume(self) -> None:
        """Finish the unloads that a previous manager left in the catalog."""
        for id, entry in self._catalog.entries.items():
            for number, (state, _) in entry.non_serving.items():
                if state != "UNAVAILABLE":
                    entry.non_serving[number] = ("UNAVAILABLE", UNLOADED)
            for version in self._versions(id):
                version.starts_sequences = True
                for load_id in version.draining:
                    self.tasks.spawn(self._retire(id, None, load_id))

    def stop(self, load_id: str) -> None:
        self.tasks.spawn(self._host.stop(load_id))

    def _versions(self, id: ModelId) -> list[VersionEntry]:
        loaded = self._catalog.entry(id).loaded
        return list(loaded.versions.values()) if loaded else []

    def _current_load_ids(self, id: ModelId) -> set[str]:
        return {version.load_id for version in self._versions(id)}

    def _hand_over_sequences(self, id: ModelId, old: LoadedModel) -> list[VersionEntry]:
        """Keep open sequences reachable through each version's successor, and return those."""
        new = self._catalog.entry(id).loaded
        if new is None or not new.versions:
            return []
        successors = []
        for number, gone in sorted(old.versions.items(), reverse=True):
            successor = new.versions.get(number)
            if successor is None and number == max(old.versions):  # The default version.
                successor = new.versions[max(new.versions)]
            if successor is None or gone.load_id in self._current_load_ids(id):
                continue
            if all(each.config.HasField("sequence_batching") for each in (gone, successor)):
                successor.draining += (gone.load_id, *gone.draining)
                successor.starts_sequences = successor.load_id in old.load_ids
                successors.append(successor)
        return successors

    async def _retire(self, id: ModelId, number: int | None, load_id: str) -> None:
        if any(load_id in version.draining for version in self._versions(id)):
            await self._host.sequences_ended(load_id)
            for version in self._versions(id):
                version.draining = tuple(each for each in version.draining if each != load_id)
            await self._host.publish()
        await self._host.stop(load_id)
        non_serving = self._catalog.entry(id).non_serving
        if non_serving.get(number) == ("UNLOADING", ""):
            non_serving[number] = ("UNAVAILABLE", UNLOADED)

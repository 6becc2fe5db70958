"""Finding models in a set of repositories. All of it blocks."""

from collections.abc import Iterable
from typing import TypeAlias

from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId, candidates
from serve_app.repository.formats import other_servers
from serve_app.repository.source import ModelSource, read_model
from serve_app.storage.folder import Folder
from serve_app.storage.roots import Root, open_root

Found: TypeAlias = dict[ModelId, ModelSource | LoadError]
"""What each model's folder says, or why that cannot be used."""


class Repositories:
    """The models that they held when this was made. Raises LoadError if one cannot be read."""

    def __init__(self, settings: Settings, roots: Iterable[Root] | None = None) -> None:
        """`roots` stand in for those that the settings name."""
        self._settings = settings
        self.homes: dict[ModelId, list[Root]] = {}
        self.public_names: dict[str, str] = {}
        """For the paths that lie outside every `model_repository`."""
        if roots is None:
            roots = [
                *map(open_root, settings.model_repository),
                *other_servers.followed_roots(settings),
            ]
        for root, names, public_names in map(other_servers.contents, roots):
            namespace = root.location if settings.model_namespacing else ""
            self.public_names |= public_names
            for name in names:
                self.homes.setdefault(ModelId(name, namespace), []).append(root)

    def named(self, name: str) -> list[ModelId]:
        return candidates(name, None, self.homes)

    def at_start(self) -> list[ModelId]:
        """The models to load at start-up, also those that are missing."""
        names = self._settings.load_model
        if self._settings.model_control_mode != "explicit" or names == ["*"]:
            return list(self.homes)
        return [id for name in names for id in self.named(name) or [ModelId(name)]]

    def folder(self, id: ModelId) -> Folder:
        homes = self.homes.get(id, [])
        if len(homes) != 1:
            places = " and ".join(root.location for root in homes) or "no repository"
            hint = "; to serve both, set --model-namespacing true" * bool(homes)
            raise LoadError(f"a model of this name is in {places}{hint}")
        return homes[0].folder(id.name)

    def read(self, ids: Iterable[ModelId], override: ModelConfig | None = None) -> Found:
        found: Found = {}
        for id in ids:
            try:
                found[id] = read_model(self.folder(id), self._settings, id.namespace, override)
            except (LoadError, OSError) as error:
                found[id] = LoadError(str(error))
        return found

    def with_steps(self, found: Found) -> Found:
        """Those, and at any depth the models that the ensembles among them run."""
        found, unseen = dict(found), list(found.values())
        while unseen:
            if isinstance(source := unseen.pop(), ModelSource):
                for step in source.config.ensemble_scheduling.step:
                    meant = candidates(step.model_name, source.id.namespace, self.homes)
                    more = self.read(id for id in meant if id not in found)
                    found |= more
                    unseen += more.values()
        return found


def scan(settings: Settings) -> Found:
    """Every model to load at start-up."""
    repositories = Repositories(settings)
    return repositories.with_steps(repositories.read(repositories.at_start()))

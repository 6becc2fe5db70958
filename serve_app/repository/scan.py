"""Finding the models in a set of repositories. Everything here may block on I/O."""

from collections.abc import Iterable
from typing import TypeAlias

from serve_app.config.model_config import ModelConfig
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId, candidates
from serve_app.repository import single_model
from serve_app.repository.formats import other_servers
from serve_app.repository.source import ModelSource, read_model
from serve_app.storage.folder import Folder
from serve_app.storage.roots import Root, open_root

Found: TypeAlias = dict[ModelId, ModelSource | LoadError]
"""What each model's folder says, or why that cannot be used."""


class Repositories:
    """A snapshot of which models the repositories hold. Raises LoadError if one is unreadable."""

    def __init__(self, settings: Settings, roots: Iterable[Root] | None = None) -> None:
        """List `roots`, or by default the repositories that the settings name."""
        self._settings = settings
        self.homes: dict[ModelId, list[Root]] = {}
        self.public_names: dict[str, str] = {}
        """What clients are told in place of each path that lies outside every repository."""
        if roots is None:
            roots = [open_root(location) for location in settings.model_repository]
            roots += map(single_model.open_location, settings.model)
            roots += other_servers.followed_roots(settings)
        for root, names in map(other_servers.list_models, roots):
            namespace = root.location if settings.model_namespacing else ""
            self.public_names |= other_servers.public_names(root)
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
        roots = self.homes.get(id)
        if not roots:
            raise LoadError("a model of this name is in no repository")
        if len(roots) > 1:
            places = " and ".join(root.location for root in roots)
            hint = "to serve both, set --model-namespacing true"
            raise LoadError(f"a model of this name is in {places}; {hint}")
        return roots[0].folder(id.name)

    def read(self, ids: Iterable[ModelId], override: ModelConfig | None = None) -> Found:
        found: Found = {}
        for id in ids:
            try:
                found[id] = read_model(self.folder(id), self._settings, id.namespace, override)
            except (LoadError, OSError) as error:
                found[id] = LoadError(str(error))
        return found

    def with_steps(self, found: Found) -> Found:
        """`found`, plus the models that the steps of its ensembles run, at any depth."""
        found = dict(found)
        unseen = list(found.values())
        while unseen:
            if isinstance(source := unseen.pop(), ModelSource):
                for step in source.config.ensemble_scheduling.step:
                    matches = candidates(step.model_name, source.id.namespace, self.homes)
                    more = self.read(id for id in matches if id not in found)
                    found |= more
                    unseen += more.values()
        return found


def scan(settings: Settings, most: int | None = None) -> Found:
    """The models to load at start-up: all, or the first `most` and their steps."""
    repositories = Repositories(settings)
    return repositories.with_steps(repositories.read(repositories.at_start()[:most]))

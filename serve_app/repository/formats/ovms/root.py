"""`config.json`, as a repository of the models that it lists."""

import contextlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from serve_app.config.store_url import is_url, parse_url
from serve_app.config.strict import StrictModel
from serve_app.core.errors import LoadError, quote
from serve_app.repository.formats.ovms.entry import Entry, convert, parse
from serve_app.repository.formats.ovms.folder import OvmsFolder, open_file
from serve_app.storage.folder import Folder, LocalFolder
from serve_app.storage.roots import open_root

_SERVABLES = ("pipeline_config_list", "mediapipe_config_list")
_LIBRARIES = ("custom_node_library_config_list", "custom_loader_config_list")


class _Item(StrictModel):
    config: dict[str, Any]
    """Validated later, so that an error in one model's entry does not fail the others."""


class _File(StrictModel):
    model_config_list: list[_Item]
    pipeline_config_list: list[dict[str, Any]] = Field(default_factory=list)
    mediapipe_config_list: list[dict[str, Any]] = Field(default_factory=list)
    custom_node_library_config_list: list[Any] = Field(default_factory=list)
    custom_loader_config_list: list[Any] = Field(default_factory=list)
    monitoring: Any = None


@dataclass(frozen=True)
class OvmsRoot:
    """One reading of `config.json`. What Manta cannot serve is listed as a model that fails."""

    location: str

    def names(self) -> list[str]:
        return list(self._entries | self._unserved)

    def folder(self, name: str) -> Folder:
        if name not in self._entries:
            raise LoadError(f"{self.location}: Manta does not serve {self._unserved[name]}")
        place = f"{self.location}: model {quote(name)}"
        if "/" in name or not name.isprintable():
            raise LoadError(f"{place}: a name cannot hold a / or a control character")
        first, *others = self._entries[name]
        entry = convert(Entry, first, place)
        notes = []
        if others:
            notes.append("it is listed more than once, and only the first counts")
        if self._file.monitoring and name == next(iter(self._entries)):
            notes.append("the file's monitoring has no effect in Manta: see --metrics-port")
        try:
            base = self._open(self._resolve(entry.base_path))
        except (LoadError, OSError) as error:
            raise LoadError(f"{place}: base_path: {error}") from None
        return OvmsFolder(f"{self.location}/{name}", base, entry, tuple(notes))

    def public_names(self) -> dict[str, str]:
        """What clients are told in place of each path."""
        names = {self.location: os.path.basename(self.location)}
        for name, (entry, *_) in self._entries.items():
            if isinstance(path := entry.get("base_path", ""), str):
                with contextlib.suppress(LoadError):
                    path = self._resolve(path)
                    names[path] = name
                    if os.path.isfile(path):  # Messages name the files beside it too.
                        names.setdefault(os.path.dirname(path), name)
        return names

    def _resolve(self, path: str) -> str:
        if path.startswith(("azure://", "azfs://")):
            raise LoadError("write an Azure path as as://ACCOUNT/CONTAINER/PATH")
        if is_url(path):
            return parse_url(path).location
        return os.path.normpath(os.path.join(os.path.dirname(self.location), path))

    def _open(self, location: str) -> Folder:
        if not is_url(location):
            return open_file(location) if os.path.isfile(location) else LocalFolder(location)
        if not parse_url(location).key:
            raise LoadError("it must name a folder within the bucket")
        parent, _, name = location.rpartition("/")
        return open_root(parent).folder(name)

    @cached_property
    def _file(self) -> _File:
        try:
            return parse(_File, Path(self.location).read_bytes(), self.location)
        except OSError as error:
            raise LoadError(f"{self.location} cannot be read: {error.strerror}") from None

    @cached_property
    def _entries(self) -> dict[str, list[dict[str, Any]]]:
        found: dict[str, list[dict[str, Any]]] = {}
        for index, item in enumerate(self._file.model_config_list):
            name = item.config.get("name")
            if not name or not isinstance(name, str):
                raise LoadError(f"{self.location}: model_config_list.{index} needs a name in text")
            found.setdefault(name, []).append(item.config)
        return found

    @cached_property
    def _unserved(self) -> dict[str, str]:
        """The name of each thing that Manta does not serve, mapped to its section of the file."""
        found = {section: section for section in _LIBRARIES if getattr(self._file, section)}
        for section in _SERVABLES:
            for item in getattr(self._file, section):
                name = str(item.get("name") or section)
                found[section if name in self._entries else name] = section
        return found

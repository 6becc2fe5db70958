"""A model's folder, wherever it lies. Paths within it are relative, with / between their parts."""

import abc
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import ClassVar, NamedTuple

from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import LoadError
from serve_app.storage import node_cache

IGNORED = "__pycache__"
VERSION = re.compile(r"(0|[1-9][0-9]{0,17})/")


class Stamp(NamedTuple):
    size: int
    tag: str
    """Changes whenever the file's content does."""

    @classmethod
    def of(cls, info: os.stat_result) -> "Stamp":
        """A copy can keep the time of modification, but not of change."""
        return cls(info.st_size, str(info.st_ctime_ns))


@dataclass(frozen=True)
class Folder(abc.ABC):
    """Every method may block, and raises OSError for what it cannot read."""

    location: str
    """A path or a URL, which ends in the model's name."""
    lists_no_tensors: ClassVar[bool] = False
    """Whether its format leaves them to the backend, even where auto-completion is off."""

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    def path(self, relative: str) -> str:
        """For messages."""
        return f"{self.location}/{relative}"

    @abc.abstractmethod
    def children(self, relative: str = "") -> set[str]:
        """The names in one of its folders. Those of folders end in /."""

    @abc.abstractmethod
    def stamps(self) -> dict[str, Stamp]:
        """Every file and folder, at any depth. The paths of folders end in /."""

    @abc.abstractmethod
    def read(self, relative: str) -> bytes: ...

    @abc.abstractmethod
    def localize(self, cache: Path, version: int) -> Path:
        """The folder on this node's disk, for as long as this process lives.

        It may lack the other versions.
        """

    def adapt(self, config: ModelConfig, version: int) -> None:  # noqa: B027
        """Set what differs between versions, where its format allows. This may raise LoadError."""


class LocalFolder(Folder):
    def children(self, relative: str = "") -> set[str]:
        folder = Path(self.location, relative)
        return {path.name + "/" * path.is_dir() for path in folder.iterdir()}

    def stamps(self) -> dict[str, Stamp]:
        return dict(_walk(self.location, "", frozenset()))

    def read(self, relative: str) -> bytes:
        return Path(self.location, relative).read_bytes()

    def localize(self, cache: Path, version: int) -> Path:
        if not os.path.isdir(self.location):
            raise LoadError(
                f"{self.location} does not exist on this node; every node that runs models needs "
                "a local repository at the same path, or keep it in an object store"
            )
        return Path(self.location)


def _walk(folder: str, prefix: str, within: frozenset[str]) -> Iterator[tuple[str, Stamp]]:
    """This follows links, as a load does, but not around in a circle."""
    real = os.path.realpath(folder)
    if real in within:
        return
    for entry in list(os.scandir(folder)):
        try:
            if entry.is_dir() and entry.name != IGNORED:
                yield f"{prefix}{entry.name}/", Stamp(0, "")
                yield from _walk(entry.path, f"{prefix}{entry.name}/", within | {real})
            elif entry.is_file():
                yield prefix + entry.name, Stamp.of(entry.stat())
        except (FileNotFoundError, PermissionError):
            continue  # If the model needs it, its load will say so.


@dataclass(frozen=True)
class ListedFolder(Folder):
    """One that is on no disk: its files are those of a listing, taken once."""

    listing: dict[str, Stamp]
    """No path in it leaves the folder. A folder need be listed only if it is empty."""

    def children(self, relative: str = "") -> set[str]:
        prefix = relative and relative + "/"
        inside = (path.removeprefix(prefix) for path in self.listing if path.startswith(prefix))
        return {"".join(path.partition("/")[:2]) for path in inside if path}

    def stamps(self) -> dict[str, Stamp]:
        return self.listing

    def download(self, relative: str, target: Path) -> None:
        target.write_bytes(self.read(relative))

    def localize(self, cache: Path, version: int) -> Path:
        needed = {k: v for k, v in self.listing.items() if not of_other_version(k, version)}
        return node_cache.fetch(cache, self.location, needed, self.download)


def of_other_version(relative: str, version: int) -> bool:
    found = VERSION.match(relative)
    return found is not None and int(found[1]) != version


def stays_inside(relative: str) -> bool:
    path = PurePosixPath(relative)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in relative)

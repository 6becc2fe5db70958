"""A local model folder as it was loaded, so that every replica runs the same bytes.

A runtime may map a file, or read it at any time. So a model runs from its node's own copy, and
a file gets into that copy only if it is the one that was loaded.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import psutil

from serve_app.core.errors import LoadError, quote
from serve_app.storage import fingerprints, node_cache
from serve_app.storage.fingerprints import DIGEST_PREFIX, LARGE_BYTES, identity
from serve_app.storage.folder import Folder, ListedFolder, Stamp, of_other_version

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_UNUSED_S = 24 * 3600
"""How long a node keeps a copy that no process uses."""


class Keeper(Protocol):
    """What a replica can get from where the snapshot was taken. Its methods block."""

    @property
    def paths(self) -> Collection[str]:
        """The files that are kept whole."""

    def read(self, relative: str) -> bytes: ...

    def digest(self, path: Path, expected_identity: str, cache: Path) -> str:
        """As `digest_if_unchanged`, on the node that took the snapshot."""


@dataclass(frozen=True)
class KeptInMemory:
    files: dict[str, bytes] = field(repr=False)

    @property
    def paths(self) -> Collection[str]:
        return self.files.keys()

    def read(self, relative: str) -> bytes:
        return self.files[relative]

    def digest(self, path: Path, expected_identity: str, cache: Path) -> str:
        return fingerprints.digest_if_unchanged(path, expected_identity, cache)


@dataclass(frozen=True)
class FolderSnapshot(ListedFolder):
    """Its methods block. A file's tag is its digest or, if it was not hashed, its identity."""

    origin: Folder
    executables: frozenset[str]
    keeper: Keeper

    @classmethod
    def take(
        cls, folder: Folder, versions: Collection[int], cache: Path, room: int, most_hashed: float
    ) -> Self:
        """Keep `room` bytes of files whole, code first. Hash others of up to `most_hashed`."""
        found = {
            path: stamp
            for path, stamp in folder.stamps().items()
            if ".git" not in path.split("/")
            and not all(of_other_version(path, version) for version in versions)
        }
        listing = {path: stamp for path, stamp in found.items() if path.endswith("/")}
        files = [path for path in found if path not in listing]
        files.sort(key=lambda path: (not path.endswith(".py"), found[path].size, path))
        kept, executables = {}, set()
        for path in files:
            file = Path(folder.path(path))
            # If the model needs such a file, its load will say so.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                info = file.stat()
                if not stat.S_ISREG(info.st_mode):
                    continue
                if info.st_size <= room:
                    data = kept[path] = file.read_bytes()
                    room -= len(data)
                    listing[path] = Stamp(len(data), fingerprints.digest_of_bytes(data))
                elif info.st_size <= most_hashed or not fingerprints.is_settled(info):
                    listing[path] = Stamp(info.st_size, fingerprints.remembered_digest(file, cache))
                elif os.access(file, os.R_OK):
                    listing[path] = Stamp(info.st_size, identity(info))
                if info.st_mode & stat.S_IXUSR:
                    executables.add(path)
        return cls(folder.location, listing, folder, frozenset(executables), KeptInMemory(kept))

    def path(self, relative: str) -> str:
        return self.origin.path(relative)

    def read(self, relative: str) -> bytes:
        """Only the files that are kept whole can be read without a copy."""
        if relative not in self.keeper.paths:
            raise FileNotFoundError(f"{self.path(relative)} was not kept")
        return self.keeper.read(relative)

    def localize(self, cache: Path, version: int, holder: object = None) -> Path:
        copies = cache / "local"
        # A copy is not flushed to the disk, so it counts only until the machine restarts.
        boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else psutil.boot_time()
        needed = {
            path: (size, f"{tag} {path in self.executables} {boot}")
            for path, (size, tag) in self.listing.items()
            if not of_other_version(path, version)
        }

        def download(relative: str, target: Path) -> None:
            self._write(relative, target, cache)
            if relative in self.executables:  # A model may run a script of its own.
                target.chmod(0o755)

        # The version is part of the location, so that one's copy does not supersede another's.
        location = f"{version}/{self.location}"
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                copy = node_cache.fetch(copies, location, needed, download, holder, durable=False)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                node_cache.sweep(copies, unused_s=0)
                copy = node_cache.fetch(copies, location, needed, download, holder, durable=False)
        except OSError as error:
            raise LoadError(
                f"its files cannot be copied on this node: {error}; give model_cache_directory a "
                "disk with room, or set `copy_files: false` in serve.yaml"
            ) from None
        node_cache.sweep_if_due(copies, _UNUSED_S)
        return copy

    def _write(self, relative: str, target: Path, cache: Path) -> None:
        file = Path(self.path(relative))
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            if self._copy_if_as_loaded(file, self.listing[relative], target, cache):
                return
        if relative in self.keeper.paths:
            target.write_bytes(self.keeper.read(relative))
        elif file.parent.exists():
            raise LoadError(
                f"its file {quote(relative)} has changed since the model was loaded, and there is "
                "no copy of it on this node; put it back, or load the model again"
            )
        else:
            raise LoadError(
                f"{file.parent} does not exist on this node; every node that runs models needs a "
                "local repository at the same path, or keep it in an object store. If it was "
                "moved, put it back, or load the model again"
            )

    def _copy_if_as_loaded(self, file: Path, loaded: Stamp, target: Path, cache: Path) -> bool:
        """It checks the very bytes that it copies, or that nothing has written to the file."""
        before = file.stat()
        if before.st_size != loaded.size:
            return False
        if loaded.tag != identity(before):
            digest = loaded.tag
            if not digest.startswith(DIGEST_PREFIX):  # This node may have a disk of its own.
                digest = self.keeper.digest(file, loaded.tag, cache)
            if loaded.size < LARGE_BYTES:
                data = file.read_bytes()
                target.write_bytes(data)
                return fingerprints.digest_of_bytes(data) == digest
            if not digest or fingerprints.remembered_digest(file, cache) != digest:
                return False
        node_cache.copy_file(file, target)
        return identity(file.stat()) == identity(before)

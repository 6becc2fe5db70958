"""The registrations, in a file that the ingress processes of one server on a node share.

A client's next connection may reach any of them. A change replaces the whole file, so a reader
needs no lock, and one `stat` tells it whether what it has read is still current.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from serve_app.storage.shared_memory.region import Region

_decode = msgspec.json.Decoder(dict[str, Region]).decode


class RegionTable:
    def __init__(self, stem: Path) -> None:
        """Join the processes that use `stem`. The first finds the table empty."""
        self._path = stem.with_suffix(".regions")
        self._regions: dict[str, Region] = {}
        # It is kept open, so that no successor can have its inode.
        self._source: tuple[IO[bytes], os.stat_result] | None = None
        with self._turn():
            self._members = stem.with_suffix(".members").open("wb")
            self._clear_if_alone()
            fcntl.flock(self._members, fcntl.LOCK_SH)

    def leave(self) -> None:
        self._forget()
        with self._turn(), self._members:
            if self._clear_if_alone():
                Path(self._members.name).unlink(missing_ok=True)

    def read(self) -> dict[str, Region]:
        try:
            if not (self._source and os.path.samestat(self._source[1], self._path.stat())):
                self._forget()
                file = self._path.open("rb")
                self._source = file, os.fstat(file.fileno())
                self._regions = _decode(file.read())
        except FileNotFoundError:
            self._forget()
        return self._regions

    @contextlib.contextmanager
    def changing(self) -> Iterator[dict[str, Region]]:
        """It waits for siblings, and may be used on any thread."""
        with self._turn():
            regions = _decode(self._path.read_bytes()) if self._path.exists() else {}
            yield regions
            draft = self._path.with_suffix(".draft")
            draft.write_bytes(msgspec.json.encode(regions))
            draft.replace(self._path)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._path.with_name("regions.lock").open("wb") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            yield

    def _clear_if_alone(self) -> bool:
        try:
            fcntl.flock(self._members, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._path.unlink(missing_ok=True)
        return True

    def _forget(self) -> None:
        if self._source:
            self._source[0].close()
        self._source, self._regions = None, {}

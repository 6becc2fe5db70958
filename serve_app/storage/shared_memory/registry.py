"""The shared-memory extension: the registered regions, for both HTTP and gRPC."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

import msgspec

from serve_app.core.errors import Code, RequestError, quote
from serve_app.storage.node_cache import exclusive_lock
from serve_app.storage.shared_memory.region import Region, RegionSlice

_OFF = "shared memory is off; start the server with --allow-client-shm true"
_MAX_REGIONS = 16_384
_MAX_NAME_LENGTH = 512
_decode = msgspec.json.Decoder(dict[str, Region]).decode


class _RegionTable:
    """The registrations, in a file that the ingress processes of one server on a node share.

    A client's next connection may reach any of them. A change replaces the whole file, so a reader
    needs no lock, and one `stat` tells it whether what it has read is still current.
    """

    def __init__(self, stem: Path) -> None:
        """Join the processes that use `stem`. The first finds the table empty."""
        self._path = stem.with_suffix(".regions")
        self._lock_file = stem.with_name("regions.lock")
        self._regions: dict[str, Region] = {}
        # The file last read. It is kept open, so that no later file can have its inode.
        self._source: tuple[IO[bytes], os.stat_result] | None = None
        with exclusive_lock(self._lock_file):
            self._members = stem.with_suffix(".members").open("wb")
            self._clear_if_alone()
            fcntl.flock(self._members, fcntl.LOCK_SH)

    def leave(self) -> None:
        self._drop_cache()
        with exclusive_lock(self._lock_file), self._members:
            if self._clear_if_alone():
                Path(self._members.name).unlink(missing_ok=True)

    def read(self) -> dict[str, Region]:
        try:
            if not (self._source and os.path.samestat(self._source[1], self._path.stat())):
                self._drop_cache()
                file = self._path.open("rb")
                self._source = file, os.fstat(file.fileno())
                self._regions = _decode(file.read())
        except FileNotFoundError:
            self._drop_cache()
        return self._regions

    def add(self, region: Region) -> None:
        with self._changing() as regions:
            if region.name in regions:
                message = f"shared memory region {quote(region.name)} is already registered"
                raise RequestError(message, Code.ALREADY_EXISTS)
            if len(regions) >= _MAX_REGIONS:
                raise RequestError(f"{_MAX_REGIONS} regions are registered; unregister some")
            regions[region.name] = region

    def remove(self, name: str) -> None:
        with self._changing() as regions:
            if name:
                regions.pop(name, None)
            else:
                regions.clear()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, Region]]:
        """Yield the regions to edit, then save them. Waits for other processes. Thread-safe."""
        with exclusive_lock(self._lock_file):
            regions = _decode(self._path.read_bytes()) if self._path.exists() else {}
            yield regions
            draft = self._path.with_suffix(".draft")
            draft.write_bytes(msgspec.json.encode(regions))
            draft.replace(self._path)

    def _clear_if_alone(self) -> bool:
        try:
            fcntl.flock(self._members, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._path.unlink(missing_ok=True)
        return True

    def _drop_cache(self) -> None:
        if self._source:
            self._source[0].close()
        self._source = None
        self._regions = {}


class RegionRegistry:
    """The regions that clients have registered. Shared memory is off until `open` is called."""

    def __init__(self) -> None:
        self._table: _RegionTable | None = None

    def open(self, group: str, folder: Path) -> None:
        """Turn shared memory on. Processes of the same `group` share their registrations."""
        self._table = _RegionTable(folder / hashlib.sha256(group.encode()).hexdigest()[:16])

    def close(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            table.leave()

    def status(self, name: str) -> list[dict[str, Any]]:
        """Describe the named region, or all regions if `name` is empty."""
        if self._table is None:
            return []
        regions = [self._find(name)] if name else self._table.read().values()
        return [
            {"name": each.name, "key": each.key, "offset": each.offset, "byte_size": each.byte_size}
            for each in sorted(regions, key=lambda each: each.name)
        ]

    async def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        if self._table is None:
            raise RequestError(_OFF, Code.UNSUPPORTED)
        if not name or max(len(name), len(key)) > _MAX_NAME_LENGTH:
            raise RequestError(f"a region's name and key have 1 to {_MAX_NAME_LENGTH} characters")
        await asyncio.to_thread(self._table.add, Region.find(name, key, offset, byte_size))

    async def unregister(self, name: str) -> None:
        """Drop the named region, or all if `name` is empty. Requests in flight keep theirs."""
        if self._table is not None:
            await asyncio.to_thread(self._table.remove, name)

    def place(self, name: str, offset: int, byte_size: int) -> RegionSlice:
        region = self._find(name)
        if offset + byte_size > region.byte_size:
            room = f"shared memory region {quote(name)}, which has {region.byte_size}"
            raise RequestError(f"{byte_size} bytes at offset {offset} do not fit in {room}")
        return RegionSlice(region, offset, byte_size)

    def _find(self, name: str) -> Region:
        if self._table is None:
            raise RequestError(_OFF)
        if (region := self._table.read().get(name)) is None:
            message = f"shared memory region {quote(name)} is not registered"
            raise RequestError(message, Code.NOT_FOUND)
        return region


def refuse_cuda() -> NoReturn:
    raise RequestError("CUDA shared memory is not supported; use the system's", Code.UNSUPPORTED)

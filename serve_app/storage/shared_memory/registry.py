"""The shared-memory extension: the registered regions, for both HTTP and gRPC."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import msgspec

from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.gpu.driver import IPC_HANDLE_BYTES
from serve_app.core.gpu.ipc import CudaRegion, CudaSlice
from serve_app.storage.node_cache import exclusive_lock
from serve_app.storage.shared_memory.cuda_copier import CudaCopier
from serve_app.storage.shared_memory.region import Region, RegionSlice

AnyRegion: TypeAlias = Region | CudaRegion
Place: TypeAlias = RegionSlice | CudaSlice

_OFF = "shared memory is off; start the server with --allow-client-shm true"
_MAX_REGIONS = 16_384
_MAX_NAME_LENGTH = 512
_STATUS_FIELDS = {
    Region: ("name", "key", "offset", "byte_size"),
    CudaRegion: ("name", "device_id", "byte_size"),
}
_decode = msgspec.json.Decoder(dict[str, AnyRegion]).decode


class _RegionTable:
    """The registrations, in a file that the ingress processes of one server on a node share.

    A client's next connection may reach any of them. A change replaces the whole file, so a reader
    needs no lock, and one `stat` tells it whether what it has read is still current.
    """

    def __init__(self, stem: Path) -> None:
        """Join the processes that use `stem`. The first finds the table empty."""
        self._path = stem.with_suffix(".regions")
        self._lock_file = stem.with_name("regions.lock")
        self._regions: dict[str, AnyRegion] = {}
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

    def read(self) -> dict[str, AnyRegion]:
        try:
            if not (self._source and os.path.samestat(self._source[1], self._path.stat())):
                self._drop_cache()
                file = self._path.open("rb")
                self._source = file, os.fstat(file.fileno())
                self._regions = _decode(file.read())
        except FileNotFoundError:
            self._drop_cache()
        return self._regions

    def add(self, region: AnyRegion) -> None:
        with self._changing() as regions:
            if region.name in regions:
                message = f"shared memory region {quote(region.name)} is already registered"
                raise RequestError(message, Code.ALREADY_EXISTS)
            if len(regions) >= _MAX_REGIONS:
                raise RequestError(f"{_MAX_REGIONS} regions are registered; unregister some")
            regions[region.name] = region

    def remove(self, name: str, kind: type[AnyRegion]) -> int:
        """Remove the named region if it is of this kind, or all that are. Gives how many remain."""
        with self._changing() as regions:
            of_kind = {key for key, region in regions.items() if isinstance(region, kind)}
            for key in of_kind & {name} if name else of_kind:
                del regions[key]
            return len(of_kind & regions.keys())

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, AnyRegion]]:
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
        self.cuda_copier = CudaCopier()

    def open(self, group: str, folder: Path) -> None:
        """Turn shared memory on. Processes of the same `group` share their registrations."""
        self._table = _RegionTable(folder / hashlib.sha256(group.encode()).hexdigest()[:16])

    def close(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            table.leave()
            self.cuda_copier.stop()

    def status(self, name: str, kind: type[AnyRegion] = Region) -> list[dict[str, Any]]:
        """Describe the named region, or all regions of this kind if `name` is empty."""
        if self._table is None:
            return []
        regions = [self._find(name, kind)] if name else self._table.read().values()
        ours = sorted((x for x in regions if isinstance(x, kind)), key=lambda each: each.name)
        return [{field: getattr(each, field) for field in _STATUS_FIELDS[kind]} for each in ours]

    async def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        table = self._table_to_add_to(name, key)
        await asyncio.to_thread(table.add, Region.find(name, key, offset, byte_size))

    async def register_cuda(self, name: str, handle: bytes, device_id: int, byte_size: int) -> None:
        table = self._table_to_add_to(name)
        if len(handle) != IPC_HANDLE_BYTES:
            raise RequestError(f"a CUDA IPC handle has {IPC_HANDLE_BYTES} bytes, not {len(handle)}")
        region = await asyncio.to_thread(self.cuda_copier.find, name, handle, device_id, byte_size)
        await asyncio.to_thread(table.add, region)

    def _table_to_add_to(self, name: str, key: str = "") -> _RegionTable:
        if self._table is None:
            raise RequestError(_OFF, Code.UNSUPPORTED)
        if not name or max(len(name), len(key)) > _MAX_NAME_LENGTH:
            raise RequestError(f"a region's name and key have 1 to {_MAX_NAME_LENGTH} characters")
        return self._table

    async def unregister(self, name: str, kind: type[AnyRegion] = Region) -> None:
        """Drop the named region, or all if `name` is empty. Requests in flight keep theirs."""
        if self._table is not None:
            remaining = await asyncio.to_thread(self._table.remove, name, kind)
            if kind is CudaRegion and not remaining:
                await asyncio.to_thread(self.cuda_copier.stop)

    def place(self, name: str, offset: int, byte_size: int) -> Place:
        region = self._find(name)
        if offset + byte_size > region.byte_size:
            room = f"shared memory region {quote(name)}, which has {region.byte_size}"
            raise RequestError(f"{byte_size} bytes at offset {offset} do not fit in {room}")
        if isinstance(region, CudaRegion):
            return CudaSlice(region, offset, byte_size)
        return RegionSlice(region, offset, byte_size)

    def _find(self, name: str, kind: type = object) -> AnyRegion:
        if self._table is None:
            raise RequestError(_OFF)
        region = self._table.read().get(name)
        if region is None or not isinstance(region, kind):
            message = f"shared memory region {quote(name)} is not registered"
            raise RequestError(message, Code.NOT_FOUND)
        return region

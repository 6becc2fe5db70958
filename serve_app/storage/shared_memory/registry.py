"""The shared-memory extension as both protocols see it."""

import asyncio
import hashlib
from pathlib import Path
from typing import Any, NoReturn

from serve_app.core.errors import Code, RequestError, quote
from serve_app.storage.shared_memory.region import Region, RegionSlice
from serve_app.storage.shared_memory.table import RegionTable

_OFF = "shared memory is off; start the server with --allow-client-shm true"
_MAX_REGIONS = 16_384
_MAX_NAME_LENGTH = 512


class RegionRegistry:
    """It is off until it is opened."""

    def __init__(self) -> None:
        self._table: RegionTable | None = None

    def open(self, group: str, folder: Path) -> None:
        """Processes of the same `group` share their registrations."""
        self._table = RegionTable(folder / hashlib.sha256(group.encode()).hexdigest()[:16])

    def close(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            table.leave()

    def status(self, name: str) -> list[dict[str, Any]]:
        """Of that region, or without a name of all."""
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
        await asyncio.to_thread(_add, self._table, Region.find(name, key, offset, byte_size))

    async def unregister(self, name: str) -> None:
        """That region, or without a name all. Requests in flight keep their places."""
        if self._table is not None:
            await asyncio.to_thread(_remove, self._table, name)

    def place(self, name: str, offset: int, byte_size: int) -> RegionSlice:
        region = self._find(name)
        if offset + byte_size > region.byte_size:
            raise RequestError(
                f"{byte_size} bytes at offset {offset} do not fit in shared memory region "
                f"{quote(name)}, which has {region.byte_size}"
            )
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


def _add(table: RegionTable, region: Region) -> None:
    with table.changing() as regions:
        if region.name in regions:
            message = f"shared memory region {quote(region.name)} is already registered"
            raise RequestError(message, Code.ALREADY_EXISTS)
        if len(regions) >= _MAX_REGIONS:
            raise RequestError(f"{_MAX_REGIONS} regions are registered; unregister some")
        regions[region.name] = region


def _remove(table: RegionTable, name: str) -> None:
    with table.changing() as regions:
        if name:
            regions.pop(name, None)
        else:
            regions.clear()

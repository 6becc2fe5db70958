"""A client's region, and reading and writing a part of it.

The file is the client's, who may shrink or remove it at any time. Touching a mapping of it would
then be SIGBUS, so nothing is mapped. Nor is it kept open: each use finds it and checks it anew.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple, Self

import msgspec
import numpy as np

from serve_app.core.errors import RequestError, quote
from serve_app.core.tensors import Buffer

_FOLDER = "/dev/shm"
_RESERVED = ("plasma", "sem.", "triton_python_backend_shm_region_")
"""Keys that clients may not use: Ray's object store, semaphores, and a neighbouring Triton's."""


class Region(msgspec.Struct, frozen=True, array_like=True, tag=True):
    name: str
    key: str
    offset: int
    byte_size: int
    identity: tuple[int, int]
    """The device and inode, which tell the registered file from a later one of the same key."""

    @classmethod
    def find(cls, name: str, key: str, offset: int, byte_size: int) -> Self:
        with _opened(name, key, os.O_RDONLY) as (_, info):
            if (end := offset + byte_size) > info.st_size:
                raise _error(name, f"would end at byte {end}, but its key has {info.st_size}")
        return cls(name, key, offset, byte_size, (info.st_dev, info.st_ino))


class RegionSlice(NamedTuple):
    """Where in a region one tensor lies."""

    region: Region
    offset: int
    byte_size: int

    def read(self) -> Buffer:
        with self._opened(os.O_RDONLY) as (file, start):
            data = np.empty(self.byte_size, np.uint8).data
            done = 0
            while done < len(data):
                if not (count := os.preadv(file, [data[done:]], start + done)):
                    raise _error(self.region.name, "shrank while it was being read")
                done += count
        return data

    def check_writable(self) -> None:
        with self._opened(os.O_WRONLY):
            pass

    def write(self, data: Buffer) -> None:
        with self._opened(os.O_WRONLY) as (file, start):
            view = memoryview(data)
            done = 0
            while done < len(view):
                done += os.pwrite(file, view[done:], start + done)

    @contextlib.contextmanager
    def _opened(self, mode: int) -> Iterator[tuple[int, int]]:
        """Open and check the region's file. Yields its descriptor and this slice's offset."""
        region = self.region
        start = region.offset + self.offset
        with _opened(region.name, region.key, mode) as (file, info):
            if (info.st_dev, info.st_ino) != region.identity:
                raise _error(region.name, "was removed and made anew; register it again")
            if start + self.byte_size > info.st_size:  # A write there would grow it.
                raise _error(region.name, "has shrunk since it was registered")
            yield file, start


@contextlib.contextmanager
def _opened(name: str, key: str, mode: int) -> Iterator[tuple[int, os.stat_result]]:
    leaf = key.lstrip("/")
    if leaf in ("", ".", "..") or "/" in leaf or "\0" in leaf:
        raise _error(name, f"has the key {quote(key)}, which is not a name in {_FOLDER}")
    if leaf.startswith(_RESERVED):
        raise _error(name, f"has the key {quote(key)}, which is reserved")
    try:
        # Without O_NONBLOCK, opening a pipe would wait for its other end.
        file = os.open(f"{_FOLDER}/{leaf}", mode | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            info = os.fstat(file)
            if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1:
                raise OSError(errno.ELOOP, "")
            yield file, info
        finally:
            os.close(file)
    except OSError as error:
        cause = "it is a link, or no plain file" if error.errno == errno.ELOOP else error.strerror
        raise _error(name, f"cannot use the key {quote(key)} on this node: {cause}") from None


def _error(name: str, cause: str) -> RequestError:
    return RequestError(f"shared memory region {quote(name)} {cause}")

"""A file that says which of a pool's models are running, and so which were when the process died.

It is mapped into memory, so a write costs no system call and outlives any kind of death.
"""

import mmap
import os
import struct
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from serve_app.core.messages import Response
from serve_app.core.runtime_folder import runtime_folder
from serve_app.scheduling.job import Executor, Job, OpenStream

_SLOT = struct.Struct("16sdd")
_SLOTS = 4096
_EMPTY = bytes(_SLOT.size)


class Running(NamedTuple):
    load_id: str
    began: float
    busy_share: float
    """Of the model's time in that process, how much its finished executions had taken."""


def read_record(path: str) -> list[Running]:
    try:
        slots = _SLOT.iter_unpack(Path(path).read_bytes())
    except OSError:  # As when the replica had a container of its own.
        return []
    return [Running(id.rstrip(b"\0").decode(), began, share) for id, began, share in slots if began]


class ExecutionRecord:
    def __init__(self) -> None:
        self.path = runtime_folder() / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.executions"
        self.path.write_bytes(_EMPTY * _SLOTS)
        with self.path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self._free = list(range(0, _SLOTS * _SLOT.size, _SLOT.size))

    def begin(self, load_id: bytes, now: float, busy_share: float) -> int | None:
        """Any thread may call this. It gives the place to pass to `end`."""
        try:
            place = self._free.pop()
        except IndexError:
            return None
        _SLOT.pack_into(self._memory, place, load_id, now, busy_share)
        return place

    def end(self, place: int | None) -> None:
        if place is not None:
            self._memory[place : place + _SLOT.size] = _EMPTY
            self._free.append(place)

    def delete_those_of_the_dead(self) -> None:
        for path in self.path.parent.glob("*-*.executions"):
            if not psutil.pid_exists(int(path.name.partition("-")[0])):
                path.unlink(missing_ok=True)


class RecordedExecutor:
    def __init__(self, record: ExecutionRecord, load_id: str, inner: Executor) -> None:
        self._record = record
        self._load_id = load_id.encode()
        self._inner = inner
        self._loaded_at = time.monotonic()
        self._busy_s = 0.0

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        began = time.monotonic()
        place = self._record.begin(self._load_id, began, self._busy_s / (began - self._loaded_at))
        try:
            return self._inner.execute(batch, open_stream)
        finally:
            self._record.end(place)
            self._busy_s += time.monotonic() - began

    def is_ready(self) -> bool:
        return self._inner.is_ready()

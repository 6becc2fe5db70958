"""A child process that opens CUDA regions for the ingress, which itself holds no CUDA context.

It checks a region when that is registered, and copies tensors between a region and the host where
the model's own process cannot reach the region. It ends with the last region, or with its parent.
"""

import contextlib
import pickle
import subprocess
import sys
import threading
import uuid
from typing import Any

import numpy as np

from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.gpu import driver
from serve_app.core.gpu.ipc import CudaRegion, CudaSlice, open_region
from serve_app.core.tensors import Buffer


class CudaCopier:
    """Its methods block, and any thread may call them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def find(self, name: str, handle: bytes, device_id: int, byte_size: int) -> CudaRegion:
        region: CudaRegion = self._ask(_find, name, handle, device_id, byte_size)
        return region

    def read(self, place: CudaSlice) -> Buffer:
        data: bytearray = self._ask(_read, place)
        return data

    def write(self, place: CudaSlice, data: Buffer) -> None:
        self._ask(_write, place, pickle.PickleBuffer(data))

    def _ask(self, *call: Any) -> Any:
        with self._lock:
            if self._child is None:
                command = [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve_parent()"]
                self._child = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
                )
            assert self._child.stdin is not None and self._child.stdout is not None
            try:
                pickle.dump(call, self._child.stdin, pickle.HIGHEST_PROTOCOL)
                self._child.stdin.flush()
                result, error = pickle.load(self._child.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                result, error = None, ("the process that opens CUDA regions died", Code.INTERNAL)
            if error and error[1] == Code.INTERNAL:  # After some errors a context stays broken.
                self._end_child()
        if error:
            raise RequestError(*error)
        return result

    def stop(self) -> None:
        """Close the regions and the context. The next call starts a new child."""
        with self._lock:
            self._end_child()

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


# The child.


def serve_parent() -> None:
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, *args = pickle.load(sys.stdin.buffer)
            answer: tuple[Any, tuple[str, Code] | None]
            try:
                answer = (function(*args), None)
            except RequestError as error:
                answer = (None, (str(error), error.code))
            pickle.dump(answer, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()


def _find(name: str, handle: bytes, device_id: int, byte_size: int) -> CudaRegion:
    gpus = driver.visible_gpus()
    if not 0 <= device_id < len(gpus):
        cause = f"has device_id {device_id}, but the server sees {len(gpus)} GPUs on this node"
        raise RequestError(f"shared memory region {quote(name)} {cause}")
    region = CudaRegion(name, handle, byte_size, device_id, gpus[device_id], uuid.uuid4().hex)
    open_region(region)
    return region


def _read(place: CudaSlice) -> bytearray:
    memory, data = open_region(place.region), bytearray(place.byte_size)
    driver.copy(memory.gpu, _address(data), memory.address + place.offset, len(data))
    return data


def _write(place: CudaSlice, data: Buffer) -> None:
    memory = open_region(place.region)
    driver.copy(memory.gpu, memory.address + place.offset, _address(data), len(data))


def _address(data: Buffer) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data

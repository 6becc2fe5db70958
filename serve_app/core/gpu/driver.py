"""CUDA's driver: contexts, memory, copies and streams. Nothing else in Manta calls it.

A GPU is named by its number in this process, or between processes by its UUID. Every call uses the
GPU's primary context, which the runtimes use too. A failure raises RequestError.
"""

import contextlib
import ctypes
import functools
import importlib
import queue
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from serve_app.core.errors import Code, RequestError
from serve_app.core.log import logger

IPC_HANDLE_BYTES = 64
_DEFAULT_STREAM = 0
_NON_BLOCKING = _LAZY_PEER_ACCESS = 1


@functools.cache
def _bindings() -> Any:
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
        (status,) = bindings.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise RequestError(f"CUDA cannot start: {error}", Code.UNSUPPORTED) from None
    if status:
        raise RequestError(f"CUDA cannot start: {status.name}", Code.UNSUPPORTED)
    return bindings


def _call(function: str, *args: object) -> Any:
    status, *results = getattr(_bindings(), function)(*args)
    if status:
        raise RequestError(f"CUDA failed in {function}: {status.name}", Code.INTERNAL)
    return results[0] if len(results) == 1 else results


@functools.cache
def visible_gpus() -> tuple[str, ...]:
    """The UUID of each GPU that this process sees, by number. This makes no context."""
    devices = (_call("cuDeviceGet", gpu) for gpu in range(_call("cuDeviceGetCount")))
    return tuple(f"GPU-{uuid.UUID(bytes=_call('cuDeviceGetUuid', d).bytes)}" for d in devices)


def usable_gpus() -> tuple[str, ...]:
    """As `visible_gpus`, but empty where CUDA cannot start."""
    try:
        return visible_gpus()
    except RequestError:
        return ()


@functools.cache
def _context(gpu: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", gpu))


@contextlib.contextmanager
def current(gpu: int) -> Iterator[None]:
    """Make a GPU this thread's current one, and then give the thread its own back."""
    _call("cuCtxPushCurrent", _context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def synchronize(gpu: int) -> None:
    """Wait for all that this process has queued on a GPU, on any stream."""
    with current(gpu):
        _call("cuCtxSynchronize")


def copy(gpu: int, target: int, source: int, nbytes: int) -> None:
    """Copy between two addresses, each on the host or on a GPU, and wait until that is done."""
    if nbytes:
        with current(gpu):
            _call("cuMemcpyAsync", target, source, nbytes, _DEFAULT_STREAM)
            _call("cuStreamSynchronize", _DEFAULT_STREAM)


class Memory:
    """A range of addresses. It is given back some time after the last reference to it goes."""

    def __init__(self, gpu: int, address: int, nbytes: int, release: str) -> None:
        self.gpu, self.address, self.nbytes = gpu, address, nbytes
        _release_with(self, gpu, release, address)

    @classmethod
    def on_gpu(cls, gpu: int, nbytes: int) -> "Memory":
        with current(gpu):
            return cls(gpu, int(_call("cuMemAlloc", max(nbytes, 1))), nbytes, "cuMemFree")

    @classmethod
    def pinned(cls, gpu: int, nbytes: int) -> "Memory":
        """On the host, where the GPU can copy from and to it while it computes."""
        with current(gpu):
            address = int(_call("cuMemHostAlloc", max(nbytes, 1), 0))
        return cls(gpu, address, nbytes, "cuMemFreeHost")

    @classmethod
    def from_ipc_handle(cls, gpu: int, handle: bytes) -> "Memory":
        """Another process's allocation. CUDA refuses a handle that this process made."""
        native = _bindings().CUipcMemHandle()
        ctypes.memmove(native.getPtr(), handle, IPC_HANDLE_BYTES)
        with current(gpu):
            address = int(_call("cuIpcOpenMemHandle", native, _LAZY_PEER_ACCESS))
            memory = cls(gpu, address, 0, "cuIpcCloseMemHandle")
            base, size = _call("cuMemGetAddressRange", address)
        memory.nbytes = int(base) + size - address
        return memory


class Stream:
    """A queue of copies, which runs beside the work of other streams."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        with current(gpu):
            self.handle = int(_call("cuStreamCreate", _NON_BLOCKING))
        _release_with(self, gpu, "cuStreamDestroy", self.handle)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Start a copy. Both ends must stay as they are until `wait` has returned."""
        if nbytes:
            with current(self.gpu):
                _call("cuMemcpyAsync", target, source, nbytes, self.handle)

    def wait(self) -> None:
        with current(self.gpu):
            _call("cuStreamSynchronize", self.handle)


def _release_with(owner: object, gpu: int, function: str, resource: int) -> None:
    weakref.finalize(owner, _releases(), (gpu, function, resource)).atexit = False


@functools.cache
def _releases() -> Callable[[tuple[int, str, int]], None]:
    """A release waits for kernels that may still use the memory, so it has a thread of its own."""
    due: queue.SimpleQueue[tuple[int, str, int]] = queue.SimpleQueue()

    def release_each() -> None:
        while True:
            gpu, function, resource = due.get()
            try:
                with current(gpu):
                    _call("cuCtxSynchronize")
                    _call(function, resource)
            except RequestError as error:
                logger.warning("%s", error)

    threading.Thread(target=release_each, name="cuda-release", daemon=True).start()
    return due.put

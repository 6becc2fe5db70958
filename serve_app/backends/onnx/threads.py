"""How many threads an ONNX model computes with. The number is fixed for each session.

A lone request is quickest on every core. But instances that run at once, each with a thread for
every core, get in one another's way. So where cores are few, a model has a session for each case.
"""

import os
import threading

import psutil

from serve_app.backends.base import Context
from serve_app.telemetry.machine import usable_cpus

_BYTES_FOR_A_THREAD = 4 * 2**20
_FEW_CORES_FOR_AN_INSTANCE = 4
_MOST_BYTES_TO_COPY = 256 * 2**20
"""A second session has its own copy of the weights."""
_LONE_RUNS = 3
"""After this many in a row, a model counts as running alone again."""


def thread_counts(context: Context) -> tuple[int, int]:
    """For an execution that is alone, and for those side by side. 0 is the runtime's choice."""
    share = os.environ.get("OMP_NUM_THREADS", "")  # The runtime itself does not read it.
    alone = int(share) if share.isdecimal() else 0
    cores = alone or min(usable_cpus(), psutil.cpu_count(logical=False) or 1)
    files = context.version_directory.rglob("*")
    nbytes = sum(file.stat().st_size for file in files if file.is_file())
    # In a pool, a small model runs on its caller's thread alone. The runtime can share its threads
    # among sessions, but then refuses any other session, such as one that a Python model opens.
    if context.in_pool and (for_its_size := 1 + nbytes // _BYTES_FOR_A_THREAD) <= cores:
        alone = cores = for_its_size
    if (given := context.number("intra_op_thread_count", -1)) >= 0:
        return given, given
    instances = len(context.device.instances)
    is_crowded = instances > 1 and 1 < cores <= _FEW_CORES_FOR_AN_INSTANCE * instances
    can_copy = nbytes <= _MOST_BYTES_TO_COPY and context.options.load != "on_demand"
    if is_crowded and can_copy and context.device.kind == "CPU":
        return alone, max(1, cores - instances + 1)  # The count includes one calling thread.
    return alone, alone


class Overlap:
    """Entered for each execution. It gives whether executions have lately run side by side."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._lone_runs = _LONE_RUNS

    def __enter__(self) -> bool:
        with self._lock:
            self._lone_runs = 0 if self._running else self._lone_runs + 1
            self._running += 1
            return self._lone_runs < _LONE_RUNS

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._running -= 1

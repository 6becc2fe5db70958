"""The CPU, memory and GPUs of the node that this process is on. The calls block."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from serve_app.config.settings import Settings


@dataclass(frozen=True)
class NodeMetrics:
    """One node's readings, each under the name of its metric."""

    node: str
    cpu: dict[str, float] = field(default_factory=dict)
    gpus: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each GPU's readings, by its UUID."""


class NodeSampler:
    def __init__(self, node: str, visible_gpus: str | None) -> None:
        """`visible_gpus` is the CUDA_VISIBLE_DEVICES that the server has on this node."""
        self._visible_gpus = visible_gpus
        self._last = NodeMetrics(node)
        self._sampled = float("-inf")
        self._cpu_times = _cpu_times()

    def sample(self, settings: Settings) -> NodeMetrics:
        if time.monotonic() - self._sampled >= settings.metrics_interval_ms / 1000:
            self._sampled = time.monotonic()
            cpu = self._cpu() if settings.allow_cpu_metrics else {}
            gpus = _gpus(self._visible_gpus) if settings.allow_gpu_metrics else {}
            self._last = NodeMetrics(self._last.node, cpu, gpus)
        return self._last

    def _cpu(self) -> dict[str, float]:
        idle_before, total_before = self._cpu_times
        idle_now, total_now = self._cpu_times = _cpu_times()
        idle, total = idle_now - idle_before, total_now - total_before
        memory = psutil.virtual_memory()
        return {
            "nv_cpu_utilization": min(1, max(0, 1 - idle / total)) if total > 0 else 0,
            "nv_cpu_memory_total_bytes": memory.total,
            "nv_cpu_memory_used_bytes": memory.total - memory.available,
        }


def _cpu_times() -> tuple[float, float]:
    """The CPUs' idle and total seconds. psutil's own percentages are kept for each thread."""
    times = psutil.cpu_times()
    return times.idle + getattr(times, "iowait", 0), sum(times[:8])


@functools.cache
def _nvml() -> Any:
    """The initialized `pynvml` module, or None without NVIDIA's driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _gpus(visible: str | None) -> dict[str, dict[str, float]]:
    if (nvml := _nvml()) is None:
        return {}
    readings: dict[str, Callable[[Any], float]] = {
        "nv_gpu_utilization": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
        "nv_gpu_memory_total_bytes": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total,
        "nv_gpu_memory_used_bytes": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
        "nv_gpu_power_usage": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "nv_gpu_power_limit": lambda gpu: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
        "nv_energy_consumption": lambda gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    }
    found: dict[str, dict[str, float]] = {}
    for uuid, gpu in _devices(visible).items():
        for name, read in readings.items():
            with contextlib.suppress(nvml.NVMLError):  # Not every GPU has every sensor.
                found.setdefault(uuid, {})[name] = read(gpu)
    return found


def _devices(visible: str | None) -> dict[str, Any]:
    """NVML's handle for each GPU that a CUDA_VISIBLE_DEVICES leaves, in its order, by UUID.

    An entry is a number or the start of a UUID. As in CUDA, an invalid one ends the list.
    """
    if (nvml := _nvml()) is None:
        return {}
    found: dict[str, Any] = {}
    with contextlib.suppress(nvml.NVMLError):
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        by_uuid = {nvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        if visible is None:
            return by_uuid
        for entry in map(str.strip, visible.split(",")):
            if entry.startswith("MIG-"):
                found[entry] = nvml.nvmlDeviceGetHandleByUUID(entry)
                continue
            named = [u for i, u in enumerate(by_uuid) if entry == str(i) or u.startswith(entry)]
            if not entry or len(named) != 1:
                break
            found[named[0]] = by_uuid[named[0]]
    return found


def own_gpu() -> str:
    """The UUID of the first GPU that this process sees, or nothing."""
    return next(iter(_devices(os.environ.get("CUDA_VISIBLE_DEVICES"))), "")


def describe_own_gpu() -> str:
    """A sentence for the message of a runtime that cannot use the GPU."""
    nvml, gpus = _nvml(), _devices(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        return "This process sees no GPU" if nvml else "This machine has no NVIDIA driver"
    gpu, driver = next(iter(gpus.values())), nvml.nvmlSystemGetDriverVersion()
    with contextlib.suppress(nvml.NVMLError):
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(gpu)
        name = nvml.nvmlDeviceGetName(gpu)
        return f"The GPU is {name}, of compute capability {major}.{minor}, with driver {driver}"
    return f"The driver is {driver}"


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

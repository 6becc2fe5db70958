from types import SimpleNamespace

import pytest

from serve_app.config.settings import Settings
from serve_app.telemetry import machine

UUIDS = ["GPU-1a", "GPU-1b", "GPU-2c"]


class Nvml:
    """Three GPUs that have only a memory sensor."""

    NVMLError = LookupError
    nvmlDeviceGetCount = staticmethod(lambda: 3)
    nvmlDeviceGetHandleByIndex = staticmethod(int)
    nvmlDeviceGetUUID = staticmethod(UUIDS.__getitem__)
    nvmlDeviceGetMemoryInfo = staticmethod(lambda gpu: SimpleNamespace(total=9, used=gpu))

    def __getattr__(self, name):
        raise LookupError(name)


@pytest.mark.parametrize(
    ("visible", "seen"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,2", [1]),
        ("GPU-2,GPU-1a", [2, 0]),
        ("GPU-1", []),
    ],
)
def test_metrics_are_of_the_visible_gpus(monkeypatch, visible, seen):
    monkeypatch.setattr(machine, "_nvml", Nvml)
    gpus = machine.NodeSampler("n", visible).sample(Settings(model_repository=".")).gpus
    used = [(uuid, readings["nv_gpu_memory_used_bytes"]) for uuid, readings in gpus.items()]
    assert used == [(UUIDS[index], index) for index in seen]

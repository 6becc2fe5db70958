"""From an entry to a config."""

import json
import os
from collections.abc import Iterator

from serve_app.config.model_config import Group, ModelConfig
from serve_app.repository.formats.ovms.entry import IGNORED, Entry

MAX_NIREQ = 256
"""Each is a thread."""
_DEFAULT_NIREQ = 2  # One request is decoded and copied while another runs.
# OpenVINO has dropped these names, and that server still takes them.
_RENAMED = {
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "GPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
    "CPU_BIND_THREAD": "ENABLE_CPU_PINNING",
}


def to_config(entry: Entry) -> ModelConfig:
    """It has no tensors and no file, which are each version's own."""
    config = ModelConfig(
        name=entry.name, version_policy=entry.model_version_policy.model_dump(exclude_none=True)
    )
    # target_device names OpenVINO's devices, which are not the GPUs that Ray hands out.
    config.instance_group.add(kind=Group.KIND_CPU, count=min(_nireq(entry), MAX_NIREQ))
    for key, value in _parameters(entry).values():
        config.parameters[key].string_value = value
    return config


def needing_openvino(entry: Entry) -> list[str]:
    """Those of its keys that no other runtime can act on."""
    return list(_parameters(entry))


def warnings(entry: Entry) -> Iterator[str]:
    yield from (f"{key} has no effect in Manta" for key in IGNORED if key in entry.model_fields_set)
    if entry.shape and entry.batch_size:
        yield "batch_size has no effect, since shape is given"
    if entry.nireq > MAX_NIREQ:
        yield f"nireq is lowered to {MAX_NIREQ}; further requests wait in the queue"


def _parameters(entry: Entry) -> dict[str, tuple[str, str]]:
    """The backend's parameter for each key that is set."""
    device = entry.target_device.strip().upper()
    given = {
        "shape": ("INPUT_SHAPES", entry.shape),
        "batch_size": ("BATCH_SIZE", "" if entry.shape else entry.batch_size),
        "layout": ("LAYOUTS", entry.layout),
        "plugin_config": ("PLUGIN_CONFIG", _properties(entry)),
        "target_device": ("TARGET_DEVICE", "" if device == "CPU" else device),
    }
    return {
        key: (parameter, value if isinstance(value, str) else json.dumps(value))
        for key, (parameter, value) in given.items()
        if value
    }


def _properties(entry: Entry) -> dict[str, bool | int | float | str]:
    found = {_RENAMED.get(key, key): value for key, value in entry.plugin_config.items()}
    streams = str(found.get("NUM_STREAMS"))
    if streams.endswith("_THROUGHPUT_AUTO"):
        del found["NUM_STREAMS"]
        found.setdefault("PERFORMANCE_HINT", "THROUGHPUT")
    elif streams == "CPU_THROUGHPUT_NUMA":
        found["NUM_STREAMS"] = "NUMA"
    if found.get("ENABLE_CPU_PINNING") in ("NUMA", "HYBRID_AWARE"):
        found["ENABLE_CPU_PINNING"] = "YES"
    return found


def _nireq(entry: Entry) -> int:
    """If it is not given, enough to keep every stream busy."""
    properties = _properties(entry)
    streams = str(properties.get("NUM_STREAMS", ""))
    if streams.isascii() and streams.isdigit():
        enough = int(streams[:9])
    elif streams or "THROUGHPUT" in str(properties.get("PERFORMANCE_HINT")):
        enough = os.cpu_count() or 1
    else:
        enough = 0
    return entry.nireq or max(enough, _DEFAULT_NIREQ)

"""ONNX Runtime's execution providers, from Triton's accelerators and parameters."""

import contextlib
import functools
import importlib
from typing import Any

import onnxruntime as ort

from serve_app.backends import OPENVINO_PROVIDER, accelerators
from serve_app.backends.base import Context
from serve_app.backends.onnx.cuda_check import CUDA, require_cuda, why_not_loaded
from serve_app.config.model_config import ConfigError
from serve_app.config.setting_lists import SWITCHES
from serve_app.core.errors import LoadError
from serve_app.core.log import logger

CPU = "CPUExecutionProvider"
TENSORRT, OPENVINO = "TensorrtExecutionProvider", "OpenVINOExecutionProvider"
_PRECISIONS = ("FP32", "FP16", "BF16", "INT8")
_RENAMED = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_TENSORRT_SWITCHES = (
    "_enable",
    "trt_int8_use_native_calibration_table",
    "trt_dump_subgraphs",
    "trt_dump_ep_context_model",
    "trt_force_sequential_engine_build",
    "trt_force_timing_cache",
    "trt_layer_norm_fp32_fallback",
    "trt_detailed_build_log",
)
_CUDA_SWITCHES = ("do_copy_in_default_stream", "use_ep_level_unified_stream")


def wanted_providers(context: Context) -> dict[str, dict[str, str]]:
    """The providers to use and their options, in the order in which they claim graph nodes."""
    chosen = accelerators.in_effect(context)
    providers = {}
    if "gpu:tensorrt" in chosen:
        providers[TENSORRT] = _tensorrt_options(chosen["gpu:tensorrt"])
    if context.device.kind == "GPU":
        providers[CUDA] = _cuda_options(context, chosen.get("gpu:cuda", {}))
    if "cpu:openvino" in chosen and context.device.kind == "GPU":
        logger.warning("%s: the openvino accelerator has no effect on a GPU", context.config.name)
    elif "cpu:openvino" in chosen:
        providers[OPENVINO] = chosen["cpu:openvino"]
    return providers


def load_providers(
    wanted: dict[str, dict[str, str]], options: ort.SessionOptions
) -> list[Any] | None:
    """Load the libraries, and return a session's `providers`; None if `options` now holds them."""
    built_in = ort.get_available_providers()
    if OPENVINO in wanted:
        if devices := _openvino_devices():
            options.add_provider_for_devices(devices, wanted[OPENVINO])
            return None
        return [(OPENVINO, {"device_type": "CPU"} | wanted[OPENVINO]), CPU]
    if CUDA in wanted:
        require_cuda()
    if TENSORRT in wanted:
        with contextlib.suppress(ImportError):  # The libraries may be on the system's path.
            importlib.import_module("tensorrt_libs")
    return [*(pair for pair in wanted.items() if pair[0] in built_in), CPU]


def require_started(wanted: dict[str, dict[str, str]], session: ort.InferenceSession) -> None:
    """Raise if a provider did not start. The runtime would only log that, and carry on."""
    missing = wanted.keys() - session.get_providers()
    if TENSORRT in missing:
        raise LoadError(
            f"ONNX Runtime could not start the tensorrt accelerator: {why_not_loaded('tensorrt')}. "
            "Check its parameters, and install manta-serve's extra tensorrt"
        )
    if missing:
        raise LoadError(f"ONNX Runtime could not start {missing.pop()}; the log has the reason")


@functools.cache
def _openvino_devices() -> list[Any]:
    """The CPU as Intel's plug-in offers it; none with a runtime that has the provider built in."""
    if OPENVINO in ort.get_available_providers():
        return []
    try:
        plugin = importlib.import_module(OPENVINO_PROVIDER)
    except ModuleNotFoundError:
        package = OPENVINO_PROVIDER.replace("_", "-")
        raise LoadError(f"the openvino accelerator needs: pip install {package}") from None
    ort.register_execution_provider_library(OPENVINO, plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == OPENVINO]
    return [device for device in devices if device.ep_metadata.get("ov_device") == "CPU"][:1]


def _tensorrt_options(given: dict[str, str]) -> dict[str, str]:
    options = {}
    for key, value in given.items():
        name = _RENAMED.get(key, key)
        if key == "precision_mode":
            if value not in _PRECISIONS:
                raise _parameter_error("tensorrt", key, f"must be one of {', '.join(_PRECISIONS)}")
            if value != "FP32":
                options[f"trt_{value.lower()}_enable"] = "True"
        elif not name.startswith("trt_"):
            raise _parameter_error("tensorrt", key, "is unknown")
        elif name.endswith(_TENSORRT_SWITCHES):
            options[name] = str(_switch("tensorrt", key, value))  # Only "True" or "False".
        elif value:
            options[name] = value
    return options


def _cuda_options(context: Context, given: dict[str, str]) -> dict[str, str]:
    options = {
        "cudnn_conv_algo_search": _choice(
            context, "cudnn_conv_algo_search", "EXHAUSTIVE", "HEURISTIC", "DEFAULT"
        ),
        "arena_extend_strategy": _choice(
            context, "arena_extend_strategy", "kNextPowerOfTwo", "kSameAsRequested"
        ),
        "do_copy_in_default_stream": str(int(context.switch("do_copy_in_default_stream", True))),
    }
    if limit := context.number("gpu_mem_limit", 0):
        options["gpu_mem_limit"] = str(limit)
    for key, value in given.items():
        if key == "device_id":
            logger.warning("%s: device_id has no effect: set gpus instead", context.config.name)
        elif value:
            options[key] = str(int(_switch("cuda", key, value))) if key in _CUDA_SWITCHES else value
    return options


def _choice(context: Context, key: str, *names: str) -> str:
    """The runtime's name for a parameter's value, which Triton's configs give as a number."""
    index = context.number(key, 0)
    if index >= len(names):
        raise ConfigError(f"parameter {key} must be from 0 to {len(names) - 1}", f'"{key}"')
    return names[index]


def _switch(accelerator: str, key: str, value: str) -> bool:
    if value.lower() not in SWITCHES:
        raise _parameter_error(accelerator, key, "must be true or false")
    return SWITCHES[value.lower()]


def _parameter_error(accelerator: str, key: str, cause: str) -> ConfigError:
    message = f"parameter {key} of the {accelerator} accelerator {cause}"
    return ConfigError(message, "execution_accelerators", f'"{key}"')

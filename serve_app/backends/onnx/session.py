"""Opening an ONNX Runtime session with the options that Triton's config can give."""

from typing import Any

import onnxruntime as ort

from serve_app.backends.base import USE_CPU_INSTEAD, Context
from serve_app.errors import LoadError
from serve_app.repository.config import ConfigError

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_GRAPH_LEVELS = {
    -1: ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
_SESSION_SWITCHES = (
    "session.use_device_allocator_for_initializers",
    "session.intra_op.allow_spinning",
    "session.inter_op.allow_spinning",
)
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"


def open_session(context: Context) -> ort.InferenceSession:
    # A model whose weights lie in files of their own is a folder.
    file = context.file / "model.onnx" if context.file.is_dir() else context.file
    on_gpu = context.device.kind == "GPU"
    providers: list[Any] = [_CPU]
    if on_gpu and _CUDA in ort.get_available_providers():
        ort.preload_dlls()
        providers.insert(0, (_CUDA, _cuda_options(context)))
    options = _session_options(context)
    try:
        session = ort.InferenceSession(str(file), options, providers)
    except Exception as error:  # The runtime's exceptions share no base class.
        raise LoadError(f"ONNX Runtime cannot load {file}: {error}") from None
    session.disable_fallback()
    # When CUDA fails to start, the runtime logs a line and carries on without it.
    if on_gpu and _CUDA not in session.get_providers():
        raise LoadError(
            "the model is placed on a GPU, but ONNX Runtime could not start CUDA: it needs the "
            f"NVIDIA driver, and the libraries of manta-serve's cuda extra; {USE_CPU_INSTEAD}"
        )
    return session


def run_options(context: Context) -> ort.RunOptions:
    options = ort.RunOptions()
    if devices := context.text(_ARENA_SHRINKAGE):
        options.add_run_config_entry(_ARENA_SHRINKAGE, devices)
    return options


def _session_options(context: Context) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = context.number("intra_op_thread_count", 0)
    options.inter_op_num_threads = context.number("inter_op_thread_count", 0)
    if context.switch("execution_mode", False):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = context.switch("enable_mem_arena", True)
    options.enable_mem_pattern = context.switch("enable_mem_pattern", True)
    options.graph_optimization_level = _GRAPH_LEVELS.get(
        context.config.optimization.graph.level, ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    )
    for key in _SESSION_SWITCHES:
        if context.text(key) is not None:
            options.add_session_config_entry(key, str(int(context.switch(key, False))))
    for library in context.config.model_operations.op_library_filename:
        options.register_custom_ops_library(library)
    return options


def _cuda_options(context: Context) -> dict[str, str]:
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
    return options


def _choice(context: Context, key: str, *names: str) -> str:
    """Triton numbers the choices that the runtime's Python API names."""
    index = context.number(key, 0)
    if index >= len(names):
        raise ConfigError(f"parameter {key} must be from 0 to {len(names) - 1}", f'"{key}"')
    return names[index]

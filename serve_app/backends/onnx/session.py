"""Opening an ONNX Runtime session with the options that Triton's config can give."""

import os

import onnxruntime as ort

from serve_app.backends.base import Context
from serve_app.backends.onnx.providers import prepare, require_started, wanted_providers
from serve_app.core.errors import LoadError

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
    wanted, options = wanted_providers(context), _session_options(context)
    providers = prepare(wanted, options)
    try:
        session = ort.InferenceSession(str(file), options, providers)
    except Exception as error:  # The runtime's exceptions share no base class.
        raise LoadError(f"ONNX Runtime cannot load {file}: {error}") from None
    session.disable_fallback()
    require_started(wanted, session)
    return session


def run_options(context: Context) -> ort.RunOptions:
    options = ort.RunOptions()
    if devices := context.text(_ARENA_SHRINKAGE):
        options.add_run_config_entry(_ARENA_SHRINKAGE, devices)
    return options


def _session_options(context: Context) -> ort.SessionOptions:
    options = ort.SessionOptions()
    share = os.environ.get("OMP_NUM_THREADS", "")  # The runtime itself does not read it.
    threads = int(share) if share.isdecimal() else 0
    options.intra_op_num_threads = context.number("intra_op_thread_count", threads)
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

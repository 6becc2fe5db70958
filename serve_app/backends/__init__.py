"""The backends."""

import importlib

from serve_app.backends.base import Backend
from serve_app.backends.info import BackendInfo
from serve_app.backends.openvino import OPENVINO
from serve_app.errors import LoadError

BACKENDS = {
    "onnxruntime": BackendInfo(
        "serve_app.backends.onnx.backend:OnnxBackend",
        threaded=True,
        default_cpu_count=2,
        settings=("default-max-batch-size", "intra_op_thread_count", "inter_op_thread_count"),
        fields=("optimization.graph", "model_operations", "batch_input", "batch_output"),
        parameters=(
            "DECODE_IMAGES",
            "intra_op_thread_count",
            "inter_op_thread_count",
            "execution_mode",
            "enable_mem_arena",
            "enable_mem_pattern",
            "memory.enable_memory_arena_shrinkage",
            "session.use_device_allocator_for_initializers",
            "session.intra_op.allow_spinning",
            "session.inter_op.allow_spinning",
            "cudnn_conv_algo_search",
            "gpu_mem_limit",
            "arena_extend_strategy",
            "do_copy_in_default_stream",
        ),
    ),
    "pytorch": BackendInfo(
        "serve_app.backends.torchscript:TorchScriptBackend",
        threaded=True,
        package="torch",
        completes_config=False,
        fields=("batch_input", "batch_output"),
        parameters=(
            "INFERENCE_MODE",
            "DISABLE_OPTIMIZED_EXECUTION",
            "DISABLE_CUDNN",
            "ENABLE_CACHE_CLEANING",
            "ENABLE_WEIGHT_SHARING",
            "INTRA_OP_THREAD_COUNT",
            "INTER_OP_THREAD_COUNT",
        ),
    ),
    "openvino": OPENVINO,
    "python": BackendInfo(
        "serve_app.backends.python.backend:PythonBackend",
        threaded=False,
        ignored_parameters=("FORCE_CPU_ONLY_INPUT_TENSORS",),
    ),
}


def backend_class(name: str) -> type[Backend]:
    info = BACKENDS[name]
    module, _, attribute = info.implementation.partition(":")
    try:
        found: type[Backend] = getattr(importlib.import_module(module), attribute)
    except ModuleNotFoundError as error:
        if not info.package:
            raise
        raise LoadError(
            f"the {name} backend needs the package {error.name!r}: pip install {info.package}"
        ) from None
    return found

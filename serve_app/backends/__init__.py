"""The backends."""

import importlib

from serve_app.backends.base import Backend
from serve_app.backends.info import BackendInfo
from serve_app.backends.openvino import OPENVINO
from serve_app.core.errors import LoadError

OPENVINO_PROVIDER = "onnxruntime_ep_openvino"
"""The module of the plug-in behind ONNX Runtime's openvino accelerator."""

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
        accelerators=("gpu:tensorrt", "gpu:cuda", "cpu:openvino"),
    ),
    "pytorch": BackendInfo(
        "serve_app.backends.pytorch.backend:PyTorchBackend",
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
    "tensorflow": BackendInfo(
        "serve_app.backends.tensorflow.backend:TensorFlowBackend",
        threaded=True,
        package="tensorflow",
        default_cpu_count=2,
        settings=("default-max-batch-size", "allow-soft-placement", "gpu-memory-fraction"),
        fields=("optimization.graph", "model_operations", "batch_input", "batch_output"),
        parameters=(
            "TF_NUM_INTRA_THREADS",
            "TF_NUM_INTER_THREADS",
            "TF_USE_PER_SESSION_THREADS",
            "TF_GRAPH_TAG",
            "TF_SIGNATURE_DEF",
            "TF_INIT_OPS_FILE",
        ),
        accelerators=("gpu:auto_mixed_precision",),
    ),
    "tensorrt": BackendInfo(
        "serve_app.backends.tensorrt.backend:TensorRtBackend",
        threaded=True,
        package="tensorrt",
        also_needs=("cuda-bindings",),
        settings=("plugins", "version-compatible"),
        fields=("batch_input", "batch_output"),
        parameters=("execution_context_allocation_strategy",),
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
            f"the {name} backend needs the package {error.name!r}: {info.install_command}"
        ) from None
    return found

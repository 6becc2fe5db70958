"""The OpenVINO backend."""

from serve_app.backends.info import BackendInfo

OPENVINO = BackendInfo(
    "serve_app.backends.openvino.backend:OpenVinoBackend",
    threaded=True,
    package="openvino",
    settings=("default-max-batch-size",),
    parameters=(
        "TARGET_DEVICE",
        "PERFORMANCE_HINT",
        "NUM_STREAMS",
        "INFERENCE_NUM_THREADS",
        "COMPILATION_NUM_THREADS",
        "HINT_BF16",
        "CPU_EXTENSION_PATH",
        "RESHAPE_IO_LAYERS",
        "ENABLE_BATCH_PADDING",
        "SKIP_OV_DYNAMIC_BATCHSIZE",
        # Manta's own.
        "PLUGIN_CONFIG",
        "INPUT_SHAPES",
        "BATCH_SIZE",
        "LAYOUTS",
        "INPUT_NAMES",
        "OUTPUT_NAMES",
        "DECODE_IMAGES",
    ),
)

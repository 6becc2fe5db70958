"""Whether ONNX Runtime can use this process's GPU, and if not, why."""

import functools
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime import datasets

from serve_app.backends.base import NoGpuError
from serve_app.telemetry.machine import describe_own_gpu

CUDA = "CUDAExecutionProvider"
_INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]', which is manta-serve's extra cuda"


@functools.cache
def require_cuda() -> None:
    """Run a tiny model, since a session also starts on a GPU for which the build has no kernels."""
    runtime = f"ONNX Runtime {ort.__version__}"
    if CUDA not in ort.get_available_providers():
        raise NoGpuError(f"this build of {runtime} is for the CPU. Uninstall it, and {_INSTALL}")
    ort.preload_dlls()
    try:
        probe = datasets.get_example("sigmoid.onnx")
        session = ort.InferenceSession(probe, providers=[CUDA], enable_fallback=False)
        if CUDA in session.get_providers():
            (given,) = session.get_inputs()
            session.run(None, {given.name: np.zeros(given.shape, np.float32)})
            return
        reason = why_not_loaded("cuda")
    except Exception as error:  # The runtime's exceptions share no base class.
        reason = str(error).strip()
    version = getattr(ort, "cuda_version", "")
    raise NoGpuError(
        f"{runtime} could not start CUDA: {reason}. {describe_own_gpu()}. It needs a GPU and a "
        f"driver that its build for CUDA {version} supports (see docs/gpus.md), and CUDA's "
        f"libraries: {_INSTALL}"
    )


def why_not_loaded(provider: str) -> str:
    """A session only logs why a provider's library does not load. Registering it raises that."""
    library = Path(ort.__file__).parent / "capi" / f"libonnxruntime_providers_{provider}.so"
    try:
        ort.register_execution_provider_library(provider, str(library))
    except Exception as error:  # The runtime's exceptions share no base class.
        return str(error).rpartition("with error: ")[2].strip()
    ort.unregister_execution_provider_library(provider)
    return "the log has the reason"

"""Picks the backend for a model's task."""

import importlib.util
import threading
from pathlib import Path

import transformers

from serve_app.backends.base import Backend, Context
from serve_app.backends.generation.backend import GenerationBackend
from serve_app.backends.generation.engine import Engine
from serve_app.backends.huggingface import files
from serve_app.backends.huggingface.architectures import require_tokenizer, task_of
from serve_app.backends.huggingface.loading import load_options, torch_device
from serve_app.backends.pytorch.backend import require_cuda
from serve_app.core.errors import LoadError

_loading = threading.Lock()
"""Transformers patches its own classes while it loads a model, so loads cannot overlap."""


def open_model(context: Context) -> Backend:
    if context.device.kind == "GPU":
        require_cuda()
    transformers.utils.logging.disable_progress_bar()
    folder = files.local_folder(context)
    task = context.options.task or task_of(folder)
    if task != "image_classification":
        require_tokenizer(folder)
    try:
        with _loading:
            if task == "generation":
                return GenerationBackend(context, _engine(context, folder))
            from serve_app.backends.huggingface.tasks import BACKENDS

            return BACKENDS[task](context, folder)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        cause = "it comes with Python code of its own, which does not run unless you allow it"
        raise LoadError(f"{cause}: set `trust_remote_code: true` in serve.yaml") from None


def _engine(context: Context, folder: Path) -> Engine:
    wanted = context.options.engine
    has_vllm = importlib.util.find_spec("vllm") is not None
    if wanted == "vllm" and not has_vllm:
        raise LoadError("the engine vllm needs the package 'vllm': pip install vllm")
    if wanted == "vllm" or (wanted is None and has_vllm and _vllm_fits(context)):
        from serve_app.backends.generation.vllm_backend import VllmEngine

        gpus = int(context.options.ray_actor_options.num_gpus or 1)
        return VllmEngine(context, {"model": str(folder), "tensor_parallel_size": gpus or 1}, {})
    from serve_app.backends.generation.transformers_engine import TransformersEngine

    trust = context.options.trust_remote_code
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **load_options(context))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    return TransformersEngine(model.to(torch_device(context)), tokenizer)


def _vllm_fits(context: Context) -> bool:
    """A build of vLLM is either for the CPU or for a GPU."""
    from vllm.platforms import current_platform

    on_cpu = torch_device(context) == "cpu"
    return bool(current_platform.is_cpu() if on_cpu else current_platform.is_cuda_alike())

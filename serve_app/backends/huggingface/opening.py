"""Picks the backend for a model's task."""

import importlib.util
from pathlib import Path

import torch
import transformers

from serve_app.backends.base import Backend, Context
from serve_app.backends.generation.backend import GenerationBackend
from serve_app.backends.generation.engine import Engine
from serve_app.backends.huggingface import files
from serve_app.backends.huggingface.architectures import (
    require_decoder,
    require_tokenizer,
    require_vocabulary,
    task_of,
)
from serve_app.backends.huggingface.loading import load_options, torch_device
from serve_app.backends.huggingface.weights import noting_missing
from serve_app.backends.imports import importing
from serve_app.backends.pytorch.backend import require_cuda
from serve_app.core.errors import LoadError, describe


def open_model(context: Context) -> Backend:
    if context.device.kind == "GPU":
        require_cuda()
    transformers.utils.logging.disable_progress_bar()
    folder = files.local_folder(context)
    task = context.options.task or task_of(folder)
    if task != "image_classification":
        require_tokenizer(folder)
    try:
        if task == "generation":
            require_decoder(folder)
            return GenerationBackend(context, _engine(context, folder))
        with importing:
            from serve_app.backends.huggingface.tasks import BACKENDS
        return BACKENDS[task](context, folder)
    except (LoadError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A model may raise anything.
        if isinstance(error, ValueError) and "trust_remote_code" in str(error):
            cause = "it comes with Python code of its own, which does not run unless you allow it"
            raise LoadError(f"{cause}: set `trust_remote_code: true` in serve.yaml") from None
        cause = f"its library cannot run it for {task}: {describe(error)}"
        cure = "check its files and its `task`, or serve it as a Python model"
        raise LoadError(f"{cause}; {cure}") from error


def _engine(context: Context, folder: Path) -> Engine:
    wanted = context.options.engine
    has_vllm = importlib.util.find_spec("vllm") is not None
    if wanted == "vllm" and not has_vllm:
        raise LoadError("the engine vllm needs the package 'vllm': pip install vllm")
    if wanted == "vllm" or (wanted is None and has_vllm and _vllm_fits(context)):
        from serve_app.backends.generation.vllm_backend import VllmEngine

        gpus = int(context.options.ray_actor_options.num_gpus or 1)
        return VllmEngine(context, {"model": str(folder), "tensor_parallel_size": gpus or 1}, {})
    with noting_missing() as missing:
        from serve_app.backends.generation.transformers_engine import TransformersEngine

        trust = context.options.trust_remote_code
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **load_options(context))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    require_vocabulary(tokenizer)
    model.to(torch_device(context))
    return TransformersEngine(context.config.name, model, tokenizer, missing)


def _vllm_fits(context: Context) -> bool:
    """A build of vLLM is either for the CPU or for a GPU."""
    from vllm.platforms import current_platform

    on_cpu = torch_device(context) == "cpu"
    return bool(current_platform.is_cpu() if on_cpu else current_platform.is_cuda_alike())

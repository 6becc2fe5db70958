"""Runs `model.pt` and `model.pt2`. Instances are threads on one copy of the weights."""

import contextlib
import importlib
import math
import re
import zipfile
from typing import Any

import torch

from serve_app.backends.base import Context, NoGpuError
from serve_app.backends.pytorch.program import Program, datatype, to_numpy
from serve_app.backends.pytorch.pt2 import CompiledPackage, ExportedProgram
from serve_app.backends.pytorch.torchscript import TorchScript
from serve_app.backends.stacker import wrong_output
from serve_app.backends.stacking import StackingBackend
from serve_app.backends.staging import Local, RunOnGpu
from serve_app.config.model_config import ConfigError, ModelConfig, datatype_of
from serve_app.config.signature import TensorSpec
from serve_app.core import dlpack
from serve_app.core.errors import LoadError
from serve_app.core.gpu.driver import Stream
from serve_app.core.tensors import DATATYPES, Array, strings
from serve_app.telemetry.machine import describe_own_gpu

_OPERATOR = re.compile(r"\b(torch(?:vision|audio|text|_scatter|_sparse|_cluster))(?:::|\.)\w+")
"""An operator of a package that registers its operators when it is imported."""


class PyTorchBackend(StackingBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.device.kind == "GPU":
            require_cuda()
        self._inference_mode = context.switch("INFERENCE_MODE", True)
        self._clean_cache = context.switch("ENABLE_CACHE_CLEANING", False)
        torch.backends.cudnn.enabled = not context.switch("DISABLE_CUDNN", False)
        if threads := context.number("INTRA_OP_THREAD_COUNT", 0):
            torch.set_num_threads(threads)
        if threads := context.number("INTER_OP_THREAD_COUNT", 0):
            torch.set_num_interop_threads(threads)
        try:
            self._program = _open_with_operators(context)
        except RuntimeError as error:
            raise LoadError(f"PyTorch cannot load {context.file}: {error}") from None

    def complete_config(self) -> None:
        self._program.complete(self.context.config)

    def prepare(self, config: ModelConfig) -> None:
        if not config.input or not config.output:
            raise ConfigError("this PyTorch model needs a config that lists its inputs and outputs")
        self._program.bind(config)
        self._batched = config.max_batch_size > 0
        self._outputs = {entry.name: TensorSpec(entry, self._batched) for entry in config.output}
        self.text_inputs = [entry.name for entry in config.input if datatype_of(entry) == "BYTES"]

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        with torch.inference_mode() if self._inference_mode else torch.no_grad():
            results = self._program.run(inputs, names)
            named = zip(names, results, strict=True)
            outputs = [self._output(self._outputs[name], value, inputs) for name, value in named]
        if self._clean_cache:
            torch.cuda.empty_cache()
        return outputs

    def staged_run(self) -> RunOnGpu | None:
        has_text = self.text_inputs or any(x.datatype == "BYTES" for x in self._outputs.values())
        return None if has_text else self._run_on_gpu

    def _run_on_gpu(self, inputs: dict[str, Any], names: list[str], stream: Stream) -> list[Local]:
        mode = torch.inference_mode() if self._inference_mode else torch.no_grad()
        with mode, torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            named = zip(names, self._program.run(inputs, names), strict=True)
            outputs = [self._gpu_output(self._outputs[name], value) for name, value in named]
        stream.wait()
        if self._clean_cache:
            torch.cuda.empty_cache()
        return outputs

    def _gpu_output(self, spec: TensorSpec, result: Any) -> Local:
        if not isinstance(result, torch.Tensor) or datatype(result.dtype) != spec.datatype:
            return self._output(spec, result, {})  # It says what is wrong.
        # A copy, since it may be an input, or a buffer that the model reuses.
        copy = torch.atleast_1d(result).clone(memory_format=torch.contiguous_format)
        capsule = torch.utils.dlpack.to_dlpack(copy)  # type: ignore[attr-defined]
        return dlpack.from_dlpack(capsule, is_complete=True)

    def _output(self, spec: TensorSpec, result: Any, inputs: dict[str, Array]) -> Array:
        if isinstance(result, torch.Tensor):
            array = to_numpy(result)
            if DATATYPES.get(array.dtype) == spec.datatype:
                return array
            found = str(result.dtype)
        elif isinstance(result, list) and all(isinstance(item, str) for item in result):
            if spec.datatype == "BYTES":
                return self._shape_text(spec, result, inputs)
            found = "a list of strings"
        else:
            found = f"a {type(result).__name__}"
        raise wrong_output(spec.name, f"is {found}, but the config says {spec.datatype}")

    def _shape_text(self, spec: TensorSpec, items: list[str], inputs: dict[str, Array]) -> Array:
        """Give a flat list of strings the shape that the config and the batch imply."""
        shape = list(spec.model_shape)
        if self._batched and shape.count(-1) > 1 and inputs:
            shape[0] = len(next(iter(inputs.values())))
        if shape.count(-1) == 1:
            shape[shape.index(-1)] = len(items) // -math.prod(shape)
        if -1 in shape or math.prod(shape) != len(items):
            cause = f"has {len(items)} strings, which do not tell a shape {list(spec.model_shape)}"
            raise wrong_output(spec.name, cause)
        return strings([item.encode() for item in items], shape)


def require_cuda() -> None:
    """Run a kernel, since a build may see a GPU for which it has none."""
    try:
        torch.ones(1, device="cuda").add(1).item()
    except (AssertionError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise NoGpuError(
            f"PyTorch {torch.__version__} cannot use CUDA here: {reason}. {describe_own_gpu()}. "
            "Install a build of PyTorch for that GPU and driver"
        ) from None


def _open_with_operators(context: Context) -> Program:
    """Open a model, after importing each package whose operators PyTorch says that it lacks."""
    imported = set()
    while True:
        try:
            return _open(context)
        except RuntimeError as error:
            found = _OPERATOR.search(f"{error} {error.__cause__ or error.__context__}")
            if not found or found[1] in imported:
                raise
        try:
            importlib.import_module(package := found[1])
        except ImportError as error:
            cause = f"{context.file} uses the operator {found[0]}, and {error}"
            raise LoadError(f"{cause}: pip install {package.replace('_', '-')}") from None
        imported.add(package)


def _open(context: Context) -> Program:
    """Load the model in the format that its archive holds, since `.pt2` names two formats."""
    names: list[str] = []
    with contextlib.suppress(zipfile.BadZipFile, IsADirectoryError):  # noqa: SIM117
        with zipfile.ZipFile(context.file) as archive:
            names = [f"/{name}" for name in archive.namelist()]
    compiled = {name.partition("/data/aotinductor/")[2].partition("/")[0] for name in names} - {""}
    if compiled:
        return CompiledPackage(context, "model" if "model" in compiled else min(compiled))
    if any(name.endswith(("/archive_format", "_exported_program.json")) for name in names):
        return ExportedProgram(context)
    if any(name.endswith("/constants.pkl") for name in names):
        return TorchScript(context)
    raise LoadError(
        f"{context.file} is not TorchScript, nor a .pt2 archive. Save it with torch.jit.save or "
        "torch.export.save, or serve a plain nn.Module and its state_dict from a model.py, as "
        "Manta's examples/torch_module does"
    )

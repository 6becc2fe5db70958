"""Runs a TorchScript `model.pt`. Instances are threads on one copy of the weights."""

import re
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from serve_app.backends.base import USE_CPU_INSTEAD, Backend, Context
from serve_app.backends.stacking import Stacker
from serve_app.errors import Code, LoadError, RequestError
from serve_app.messages import Response
from serve_app.repository.config import ConfigError, datatype_of
from serve_app.repository.hidden_tensors import batch_inputs, with_hidden_tensors
from serve_app.scheduling.job import Job, OpenOutlet
from serve_app.tensors import BF16, DATATYPES, Array

_INDEXED = re.compile(r".*?__([0-9]+)")


class TorchScriptBackend(Backend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        kind = context.device.kind
        if kind == "GPU" and not torch.cuda.is_available():
            raise LoadError(
                f"the model is placed on a GPU, but PyTorch {torch.__version__} cannot use CUDA "
                f"here; {USE_CPU_INSTEAD}"
            )
        self._device = torch.device("cuda" if kind == "GPU" else "cpu")
        self._inference_mode = context.switch("INFERENCE_MODE", True)
        self._optimize = not context.switch("DISABLE_OPTIMIZED_EXECUTION", False)
        self._clean_cache = context.switch("ENABLE_CACHE_CLEANING", False)
        torch.backends.cudnn.enabled = not context.switch("DISABLE_CUDNN", False)
        if threads := context.number("INTRA_OP_THREAD_COUNT", 0):
            torch.set_num_threads(threads)
        if threads := context.number("INTER_OP_THREAD_COUNT", 0):
            torch.set_num_interop_threads(threads)
        # With KIND_MODEL, each weight stays on the device from which it was saved.
        self._module = _load(context, None if kind == "MODEL" else self._device)

    def complete_config(self) -> None:
        """TorchScript records neither shapes nor datatypes."""

    def start(self) -> None:
        config = with_hidden_tensors(self.context.config)
        if not config.input or not config.output:
            raise ConfigError(
                "a TorchScript model needs a config that lists its inputs and outputs"
            )
        for entry in (*config.input, *config.output):
            if datatype_of(entry) == "BYTES":
                message = f"{entry.name!r} is TYPE_STRING, which this backend does not support"
                raise ConfigError(message, f'"{entry.name}"')
        names = [*(entry.name for entry in config.input), *batch_inputs(config)]
        self._argument_of = _bind_inputs(names, self._module.forward.schema.arguments[1:])
        self._position_of = _positions([entry.name for entry in config.output])
        self._datatypes = {entry.name: datatype_of(entry) for entry in config.output}
        self._stacker = Stacker(config, self._run)

    def execute(self, batch: list[Job], outlet: OpenOutlet) -> list[Response]:
        return self._stacker.execute([job.request for job in batch])

    def _run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        mode = torch.inference_mode() if self._inference_mode else torch.no_grad()
        with mode, torch.jit.optimized_execution(self._optimize):  # type: ignore[attr-defined]
            arguments = {
                self._argument_of[name]: _to_torch(array).to(self._device)
                for name, array in inputs.items()
            }
            result = self._module(**arguments)
            results = result if isinstance(result, tuple | list) else [result]
            outputs = [self._output(name, results) for name in names]
        if self._clean_cache:
            torch.cuda.empty_cache()
        return outputs

    def _output(self, name: str, results: Sequence[Any]) -> Array:
        position = self._position_of[name]
        if position >= len(results) or not isinstance(results[position], torch.Tensor):
            kinds = ", ".join(type(result).__name__ for result in results)
            cause = f"must be a tensor at position {position}, but the model returned ({kinds})"
        else:
            array = _to_numpy(results[position])
            if DATATYPES.get(array.dtype) == self._datatypes[name]:
                return array
            cause = f"is {results[position].dtype}, but the config says {self._datatypes[name]}"
        raise RequestError(f"output {name!r} {cause}", Code.INTERNAL)


def _load(context: Context, device: torch.device | None) -> Any:
    file = context.file
    if not _is_torchscript(context):
        raise LoadError(
            f"{file} is not TorchScript. Save it with torch.jit.save, or serve a plain nn.Module "
            "and its state_dict from a model.py, as Manta's examples/torch_module does"
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That TorchScript is deprecated is no news to its users.
        try:
            return torch.jit.load(file, map_location=device).eval()
        except RuntimeError as error:
            raise LoadError(f"PyTorch cannot load {file}: {error}") from None


def _is_torchscript(context: Context) -> bool:
    if not zipfile.is_zipfile(context.file):
        return False
    with zipfile.ZipFile(context.file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _positions(names: list[str]) -> dict[str, int]:
    """By `name__index` if every name has that form, and otherwise by order."""
    indexed = {name: int(found[1]) for name in names if (found := _INDEXED.fullmatch(name))}
    return indexed if len(indexed) == len(names) else {name: i for i, name in enumerate(names)}


def _bind_inputs(names: list[str], arguments: list[Any]) -> dict[str, str]:
    """The argument of `forward` for each input: by its name, or else by its position."""
    known = {argument.name: argument for argument in arguments}
    if set(names) <= known.keys():
        bound = {name: name for name in names}
    else:
        bound = {n: arguments[i].name for n, i in _positions(names).items() if i < len(arguments)}
    needed = {name for name, argument in known.items() if not argument.has_default_value()}
    given = set(bound.values())
    if len(given) != len(names) or not needed <= given:
        message = f"the inputs {names} do not match the model's forward({', '.join(known)})"
        raise ConfigError(message, "input")
    for name, argument in bound.items():
        if str(known[argument].type) not in ("Tensor", "Optional[Tensor]"):
            raise ConfigError(
                f"input {name!r} goes to the argument {argument!r}, "
                f"a {known[argument].type}, but this backend passes only tensors",
                f'"{name}"',
            )
    return bound


def _to_torch(array: Array) -> torch.Tensor:
    array = np.require(array, requirements=["A", "W"])  # A model may write to its inputs.
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().to("cpu", copy=True)  # It may be a buffer that the model reuses.
    if tensor.dtype == torch.bfloat16:
        return np.atleast_1d(tensor.view(torch.int16).numpy().view(BF16))
    return np.atleast_1d(tensor.numpy())

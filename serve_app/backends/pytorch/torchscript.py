"""A TorchScript module, and how a config's tensors meet its `forward`."""

import warnings
from typing import Any

import torch

from serve_app.backends.base import Context
from serve_app.backends.pytorch.program import Program, positions, to_torch
from serve_app.backends.stacker import wrong_output
from serve_app.config.hidden_tensors import input_names
from serve_app.config.model_config import ConfigError, ModelConfig, datatype_of
from serve_app.core.tensors import Array

_TEXT, _DICT = "List[str]", "Dict[str, Tensor]"


class TorchScript(Program):
    def __init__(self, context: Context) -> None:
        kind = context.device.kind
        self._device = torch.device("cuda" if kind == "GPU" else "cpu")
        self._optimize = not context.switch("DISABLE_OPTIMIZED_EXECUTION", False)
        # With KIND_MODEL, each weight stays on the device from which it was saved.
        location = None if kind == "MODEL" else self._device
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Users of TorchScript know that it is deprecated.
            self._module = torch.jit.load(context.file, map_location=location).eval()

    def bind(self, config: ModelConfig) -> None:
        schema = self._module.forward.schema
        names = input_names(config)
        arguments = schema.arguments[1:]
        self._takes_dict = [str(argument.type) for argument in arguments] == [_DICT]
        self._gives_text = str(schema.returns[0].type) == _TEXT
        self._position_of = positions([entry.name for entry in config.output])
        if self._takes_dict:
            self._argument_of = {name: name for name in names}
            types = dict.fromkeys(names, "Tensor")
        else:
            self._argument_of = _bind_inputs(names, arguments)
            types = {argument.name: str(argument.type) for argument in arguments}
        text = {entry.name for entry in config.input if datatype_of(entry) == "BYTES"}
        for name, argument in self._argument_of.items():
            given = _TEXT if name in text else "Tensor"
            if types[argument] not in (given, f"Optional[{given}]"):
                ours = f"input {name!r} is passed as a {given}"
                theirs = f"{argument!r} is a {types[argument]} in the model"
                raise ConfigError(f"{ours}, but {theirs}", f'"{name}"')

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Any]:
        arguments = {self._argument_of[name]: self._value(array) for name, array in inputs.items()}
        with torch.jit.optimized_execution(self._optimize):  # type: ignore[attr-defined]
            result = self._module(arguments) if self._takes_dict else self._module(**arguments)
        return [self._output(name, result) for name in names]

    def _value(self, array: Array) -> Any:
        return array.ravel().tolist() if array.dtype.hasobject else to_torch(array, self._device)

    def _output(self, name: str, result: Any) -> Any:
        if isinstance(result, dict):
            if name not in result:
                raise wrong_output(name, f"is not among the model's keys, {list(result)}")
            return result[name]
        several = isinstance(result, tuple | list) and not self._gives_text
        results = result if several else [result]
        position = self._position_of[name]
        if position >= len(results):
            kinds = ", ".join(type(each).__name__ for each in results)
            cause = f"must be a tensor at position {position}, but the model returned ({kinds})"
            raise wrong_output(name, cause)
        return results[position]


def _bind_inputs(names: list[str], arguments: list[Any]) -> dict[str, str]:
    """The argument of `forward` for each input: by its name, or else by its position."""
    known = {argument.name: argument for argument in arguments}
    if set(names) <= known.keys():
        bound = {name: name for name in names}
    else:
        bound = {n: arguments[i].name for n, i in positions(names).items() if i < len(arguments)}
    needed = {name for name, argument in known.items() if not argument.has_default_value()}
    given = set(bound.values())
    if len(given) != len(names) or not needed <= given:
        message = f"the inputs {names} do not match the model's forward({', '.join(known)})"
        raise ConfigError(message, "input")
    return bound

"""A model's tensors that clients never see: sequence controls, state and batch inputs."""

import copy
from typing import Any, NamedTuple

from serve_app.config.model_config import ConfigError, ModelConfig, data_type_for, datatype_of
from serve_app.core.tensors import DATATYPES, DTYPES, DType

_VALUE_FIELDS = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


class ControlInput(NamedTuple):
    name: str
    kind: str
    """START, END, READY or CORRID."""
    dtype: DType
    values: tuple[Any, ...]
    """The values that stand for false and for true. CORRID has none."""


def controls(config: ModelConfig) -> list[ControlInput]:
    """A sequence model's control inputs. Raises ConfigError for an invalid one."""
    found: dict[str, ControlInput] = {}
    for entry in config.sequence_batching.control_input:
        for control_config in entry.control:
            control = _control(entry.name, control_config)
            if control.kind in found:
                raise ConfigError(f"there are two {control.kind} controls", f'"{entry.name}"')
            found[control.kind] = control
    return list(found.values())


def _control(name: str, control_config: Any) -> ControlInput:
    kind = control_config.Kind.Name(control_config.kind).removeprefix("CONTROL_SEQUENCE_")
    fields = [field for field in _VALUE_FIELDS if getattr(control_config, field)]
    if kind == "CORRID":
        if not fields and datatype_of(control_config) in _ID_TYPES:
            return ControlInput(name, kind, DTYPES[datatype_of(control_config)], ())
        needs = "a data_type that is TYPE_STRING or an integer of 32 or 64 bits, and no values"
    else:
        values = tuple(getattr(control_config, fields[0])) if len(fields) == 1 else ()
        if len(values) == 2:
            return ControlInput(name, kind, DTYPES[_VALUE_FIELDS[fields[0]]], values)
        needs = f"two values in exactly one of {', '.join(_VALUE_FIELDS)}"
    raise ConfigError(f"control input {name!r} needs {needs}", "control_input", f'"{name}"')


def with_hidden_tensors(config: ModelConfig) -> ModelConfig:
    """A copy of the config whose inputs and outputs include sequence controls and state."""
    full = copy.deepcopy(config)
    for control in controls(config):
        data_type = data_type_for(DATATYPES[control.dtype])
        full.input.add(name=control.name, data_type=data_type, dims=[1])
    for state in config.sequence_batching.state:
        full.input.add(name=state.input_name, data_type=state.data_type, dims=state.dims)
        if all(output.name != state.output_name for output in config.output):
            full.output.add(name=state.output_name, data_type=state.data_type, dims=state.dims)
    return full


def batch_inputs(config: ModelConfig) -> dict[str, Any]:
    """Each `batch_input`, under every name that it goes by."""
    return {name: entry for entry in config.batch_input for name in entry.target_name}


def input_names(config: ModelConfig) -> list[str]:
    return [*(entry.name for entry in config.input), *batch_inputs(config)]


def scattered_outputs(config: ModelConfig) -> dict[str, str]:
    """The name of each `batch_output`, mapped to the input whose shape it takes."""
    return {name: each.source_input[0] for each in config.batch_output for name in each.target_name}

"""The two kinds of `model.pt2`: an AOTInductor package, and a `torch.export` program."""

import dataclasses
import re
import sys
from typing import Any

import torch
from torch.utils import _pytree as pytree

from serve_app.backends.base import DEFAULT_MAX_BATCH_SIZE, Context
from serve_app.backends.graph import Graph, GraphTensor, check_batch_limit, tensor_error
from serve_app.backends.pytorch.compiled_inputs import read_inputs
from serve_app.backends.pytorch.program import Program, datatype, positions, to_torch
from serve_app.config.hidden_tensors import batch_inputs, input_names
from serve_app.config.model_config import ConfigError, ModelConfig, datatype_of
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.log import logger
from serve_app.core.tensors import Array

_PATH = re.compile(r"(ARGS|KWARGS|RESULT)(\[.*)?")


class _Exported(Program):
    """What both kinds of `.pt2` share: they take and return a flat list of tensors."""

    _inputs: list[list[str]]
    _outputs: list[list[str]]

    def bind(self, config: ModelConfig) -> None:
        for entry in (*config.input, *config.output):
            if datatype_of(entry) == "BYTES" or getattr(entry, "optional", False):
                cause = "a .pt2 model has neither strings nor optional inputs"
                raise ConfigError(f"{entry.name!r} cannot be served: {cause}", f'"{entry.name}"')
        self._input_at = _match_leaves(input_names(config), self._inputs, "input")
        output_names = [entry.name for entry in config.output]
        self._output_at = _match_leaves(output_names, self._outputs, "output")
        self._order = sorted(self._input_at, key=self._input_at.__getitem__)


class CompiledPackage(_Exported):
    def __init__(self, context: Context, name: str) -> None:
        # `aoti_load_package` allows one run at a time, and starts a C++ compiler to probe the CPU.
        self._loader = torch._C._aoti.AOTIModelPackageLoader(
            str(context.file), name, False, len(context.device.instances), -1
        )
        self._device = torch.device(self._loader.get_metadata()["AOTI_DEVICE_KEY"])
        kind = "CPU" if self._device.type == "cpu" else "GPU"
        if context.device.kind not in (kind, "MODEL"):
            raise LoadError(
                f"{context.file} was compiled for {self._device}, but the model is placed on a "
                f"{context.device.kind}: its instance_group needs KIND_{kind}"
            )
        takes, gives = map(pytree.treespec_loads, self._loader.get_call_spec())
        self._inputs, self._outputs = _leaf_names(takes, "input"), _leaf_names(gives, "output")
        self._compiled = read_inputs(context.file, name)
        if len(self._compiled) < len(self._inputs):
            cause = "does not tell its shapes, so the config's dims must allow no others"
            logger.warning("%s %s", context.file, cause)

    def bind(self, config: ModelConfig) -> None:
        super().bind(config)
        compiled = self._compiled
        self._limits = {name: compiled[i] for name, i in self._input_at.items() if i in compiled}
        for name, entry in ({e.name: e for e in config.input} | batch_inputs(config)).items():
            if name not in self._limits:
                continue
            limits = self._limits[name]
            ours, theirs = datatype_of(entry), datatype(getattr(torch, limits.dtype))
            if ours != theirs:
                raise tensor_error("input", name, f"is {ours}, but {theirs} in the model")
            stacked = not getattr(entry, "allow_ragged_batch", True)
            if stacked and limits.sizes:
                check_batch_limit(config, limits.sizes[0][1], "the package")

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Any]:
        for name, limits in self._limits.items():
            if cause := limits.mismatch(inputs[name].shape):
                raise RequestError(f"input {name!r} {cause}", Code.INVALID_ARG)
        results = self._loader.run([to_torch(inputs[name], self._device) for name in self._order])
        return [results[self._output_at[name]] for name in names]


class ExportedProgram(_Exported):
    def __init__(self, context: Context) -> None:
        from torch.export.passes import move_to_device_pass  # Slow, and only this format needs it.

        self._device = torch.device("cuda" if context.device.kind == "GPU" else "cpu")
        with context.file.open("rb") as file:  # A path would have to end in .pt2.
            program = torch.export.load(file)
        if context.device.kind != "MODEL":
            program = move_to_device_pass(program, self._device)
        self._module = program.module()
        self._spec = program.call_spec.in_spec
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
        takes: list[Any] = [s.arg for s in signature.input_specs if s.kind.name == "USER_INPUT"]
        gives: list[Any] = [s.arg for s in signature.output_specs if s.kind.name == "USER_OUTPUT"]
        # Arguments that are not tensors were fixed by the export, but must still be passed.
        self._arguments = [getattr(argument, "value", None) for argument in takes]
        self._slots, self._results = _tensors(takes, values), _tensors(gives, values)
        leaves = _leaf_names(self._spec, "input")
        self._inputs = [[*leaves[i], takes[i].name] for i in self._slots]
        leaves = _leaf_names(program.call_spec.out_spec, "output")
        self._outputs = [leaves[i] for i in self._results]
        self._input_tensors = [_describe(tensor) for tensor in self._slots.values()]
        self._output_tensors = [_describe(tensor) for tensor in self._results.values()]
        self._limits = [_most_rows(t, program.range_constraints) for t in self._slots.values()]
        self._result_at = list(self._results)
        if context.device.kind == "MODEL" and self._slots:
            self._device = next(iter(self._slots.values())).device

    def complete(self, config: ModelConfig) -> None:
        inputs = {f"INPUT__{i}": tensor for i, tensor in enumerate(self._input_tensors)}
        outputs = {f"OUTPUT__{i}": tensor for i, tensor in enumerate(self._output_tensors)}
        Graph(inputs, outputs).complete(config, min([DEFAULT_MAX_BATCH_SIZE, *self._limits]))

    def bind(self, config: ModelConfig) -> None:
        super().bind(config)
        inputs = {name: self._input_tensors[i] for name, i in self._input_at.items()}
        outputs = {name: self._output_tensors[i] for name, i in self._output_at.items()}
        graph = Graph(inputs, outputs)
        graph.check(config)
        self._scalars = graph.scalars(config)
        for entry in config.input:
            if not entry.allow_ragged_batch:
                check_batch_limit(config, self._limits[self._input_at[entry.name]], "the export")

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Any]:
        flat = list(self._arguments)
        for slot, name in zip(self._slots, self._order, strict=True):
            tensor = to_torch(inputs[name], self._device)
            flat[slot] = tensor.reshape(()) if name in self._scalars else tensor
        args, kwargs = pytree.tree_unflatten(flat, self._spec)
        results = pytree.tree_leaves(self._module(*args, **kwargs))
        return [results[self._result_at[self._output_at[name]]] for name in names]


def _tensors(arguments: list[Any], values: dict[str, Any]) -> dict[int, torch.Tensor]:
    """The export's placeholder for each argument that is a tensor, by position."""
    found = {i: values.get(argument.name) for i, argument in enumerate(arguments)}
    return {i: value for i, value in found.items() if isinstance(value, torch.Tensor)}


def _describe(tensor: torch.Tensor) -> GraphTensor:
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return GraphTensor(datatype(tensor.dtype), shape)


def _most_rows(tensor: Any, ranges: dict[Any, Any]) -> int:
    if tensor.ndim and isinstance(tensor.shape[0], torch.SymInt):
        bounds = ranges.get(tensor.shape[0].node.expr)
        if bounds is not None and bounds.upper < sys.maxsize:
            return int(bounds.upper)
    return sys.maxsize


def _leaf_names(spec: Any, kind: str) -> list[list[str]]:
    """The names of each tensor in a call: its path as Triton writes it, then any dict key."""
    tree = pytree.tree_unflatten(range(spec.num_leaves), spec)
    roots = zip(("ARGS", "KWARGS"), tree, strict=True) if kind == "input" else [("RESULT", tree)]
    leaves = []
    for root, branch in roots:
        for path, _ in pytree.tree_flatten_with_path(branch)[0]:
            steps: Any = path  # Each holds an index, a key or an attribute's name.
            keys = [dataclasses.astuple(step)[0] for step in steps]
            last = [key for key in keys[-1:] if isinstance(key, str)]
            leaves.append([root + "".join(f"[{key}]" for key in keys), *last])
    return leaves


def _match_leaves(names: list[str], leaves: list[list[str]], kind: str) -> dict[str, int]:
    """The leaf that each config name means: by name, or else by position as in TorchScript."""
    known = [[*leaf, f"{kind.upper()}__{i}"] for i, leaf in enumerate(leaves)]
    matches = {name: [i for i, leaf in enumerate(known) if name in leaf] for name in names}
    found = {name: match[0] for name, match in matches.items() if len(match) == 1}
    if len(found) < len(names) and not any(_PATH.fullmatch(name) for name in names):
        ordered = positions(names)
        if found.items() <= ordered.items():  # A name that the model knows is never overruled.
            found = ordered
    taken = set(found.values())
    complete = kind == "output" or len(taken) == len(names) == len(leaves)
    if len(found) < len(names) or max(taken) >= len(leaves) or not complete:
        theirs = [leaf[0] for leaf in leaves]
        raise ConfigError(f"the {kind}s {names} do not match the model's, {theirs}", kind)
    return found

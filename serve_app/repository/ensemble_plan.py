"""Checking an ensemble's graph against the models of its steps, and planning how to run it."""

import graphlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.config.signature import Signature, TensorSpec
from serve_app.core.model_id import ModelId

INPUTS = -1
"""Stands where a step's index does, for the ensemble's own inputs and for its outermost scope."""


class TensorSource(NamedTuple):
    """Where a tensor comes from: a step, and its name there."""

    step: int
    name: str


@dataclass(frozen=True)
class Step:
    model: ModelId
    version: str
    inputs: dict[str, TensorSource]
    outputs: tuple[str, ...]
    decoupled: bool
    stateful: bool
    """Whether it runs sequences, so that the order of its requests matters."""
    scope: int
    """The decoupled step for each of whose responses it runs, or INPUTS if it runs once."""


@dataclass(frozen=True)
class Plan:
    steps: dict[int, Step]
    """By their index in the config, each after those that feed it."""
    outputs: dict[str, TensorSource]

    @property
    def decoupled(self) -> bool:
        return any(step.decoupled for step in self.steps.values())

    @property
    def stateful(self) -> bool:
        return any(step.stateful for step in self.steps.values())

    def scope_of(self, sources: Sequence[TensorSource]) -> int:
        """The scope in which all of these tensors exist. Raises ValueError if there is none."""
        lineages = [self._lineage(source.step) for source in sources]
        deepest = max(lineages, key=len, default=[])
        for lineage in lineages:
            if lineage != deepest[: len(lineage)]:
                raise ValueError(*(self.steps[each[-1]].model.name for each in (lineage, deepest)))
        return deepest[-1] if deepest else INPUTS

    def _lineage(self, index: int) -> list[int]:
        """The decoupled steps upstream of a step's outputs, outermost first."""
        if index == INPUTS:
            return []
        step = self.steps[index]
        return self._lineage(step.scope) + [index] * step.decoupled


class StepModel(NamedTuple):
    id: ModelId
    config: ModelConfig
    plan: Plan | None = None


def _title(config: ModelConfig, index: int) -> str:
    return f"step {index + 1} ({config.ensemble_scheduling.step[index].model_name})"


def _fault(config: ModelConfig, index: int, cause: str, *path: str) -> ConfigError:
    model = config.ensemble_scheduling.step[index].model_name
    where = ["ensemble_scheduling", *["model_name"] * (index + 1), f'"{model}"', *path]
    return ConfigError(f"{_title(config, index)} {cause}", *where)


def _producers(config: ModelConfig) -> dict[str, TensorSource]:
    found = {entry.name: TensorSource(INPUTS, entry.name) for entry in config.input}
    for index, step in enumerate(config.ensemble_scheduling.step):
        for name, tensor in sorted(step.output_map.items()):
            if (other := found.get(tensor)) is not None:
                origin = "the client" if other.step == INPUTS else _title(config, other.step)
                cause = f"gives tensor {tensor!r}, which already comes from {origin}"
                raise _fault(config, index, cause, f'"{tensor}"')
            found[tensor] = TensorSource(index, name)
    return found


def order_steps(config: ModelConfig) -> list[int]:
    """Each step's index after those that feed it. This checks all that needs no other model."""
    steps = config.ensemble_scheduling.step
    if not steps:
        raise ConfigError("the ensemble has no step", "ensemble_scheduling")
    producers = _producers(config)
    feeders: dict[int, dict[int, str]] = {}
    for index, step in enumerate(steps):
        if not (step.model_name and step.input_map and step.output_map):
            raise _fault(config, index, "needs a model_name, an input_map and an output_map")
        for tensor in sorted(step.input_map.values()):
            if tensor not in producers:
                cause = f"takes tensor {tensor!r}, which is no input, and which no step gives"
                raise _fault(config, index, cause, f'"{tensor}"')
            feeders.setdefault(index, {})[producers[tensor].step] = tensor
    for entry in config.output:
        if producers.get(entry.name, TensorSource(INPUTS, "")).step == INPUTS:
            raise ConfigError(f"no step gives output {entry.name!r}", "output", f'"{entry.name}"')
    try:
        return [i for i in graphlib.TopologicalSorter(feeders).static_order() if i != INPUTS]
    except graphlib.CycleError as error:
        first, *rest = cycle = error.args[1]
        links = zip(cycle, rest, strict=False)
        way = " ".join(f"-> {feeders[b][a]!r} -> {_title(config, b)}" for a, b in links)
        raise _fault(config, first, f"is in a cycle: {_title(config, first)} {way}") from None


def plan_ensemble(config: ModelConfig, find: Callable[[str, str], StepModel]) -> Plan:
    """`find` gives a model by name and version, or raises LookupError with the reason."""
    producers, own = _producers(config), Signature(config)
    plan = Plan({}, {name: producers[name] for name in own.outputs})
    offered = {name: (spec, "the ensemble's input") for name, spec in own.inputs.items()}
    for index in order_steps(config):
        given = config.ensemble_scheduling.step[index]
        version = "" if given.model_version == -1 else str(given.model_version)
        try:
            model = find(given.model_name, version)
        except LookupError as error:
            raise _fault(config, index, f"cannot run: {error.args[0]}") from None
        signature = _check_step(config, index, model.config)
        for name, tensor in given.input_map.items():
            if name in signature.image_inputs and offered[tensor][0].datatype == "BYTES":
                cause = _mismatch_of_images(tensor, *offered[tensor])
            else:
                cause = _mismatch(tensor, signature.inputs[name], *offered[tensor])
            if cause:
                raise _fault(config, index, f"takes {cause}", f'"{tensor}"')
        for name, tensor in given.output_map.items():
            offered[tensor] = (signature.outputs[name], _title(config, index))
        inputs = {name: producers[tensor] for name, tensor in given.input_map.items()}
        try:
            scope = plan.scope_of(list(inputs.values()))
        except ValueError as error:
            raise _fault(config, index, _unpaired(error)) from None
        plan.steps[index] = Step(
            model.id,
            version,
            inputs,
            tuple(given.output_map),
            model.plan.decoupled if model.plan else model.config.model_transaction_policy.decoupled,
            model.plan.stateful if model.plan else model.config.HasField("sequence_batching"),
            scope,
        )
    for name, spec in own.outputs.items():
        if cause := _mismatch(name, spec, *offered[name]):
            raise ConfigError(f"the ensemble gives {cause}", "output", f'"{name}"')
    try:
        plan.scope_of(list(plan.outputs.values()))
    except ValueError as error:
        raise ConfigError(f"the ensemble's output {_unpaired(error)}", "output") from None
    return plan


def _unpaired(error: ValueError) -> str:
    return "mixes the streams of {!r} and {!r}, whose responses cannot be paired".format(
        *error.args
    )


def _check_step(config: ModelConfig, index: int, model: ModelConfig) -> Signature:
    given, signature = config.ensemble_scheduling.step[index], Signature(model)
    sides: list[tuple[str, Any, dict[str, TensorSpec]]] = [
        ("input", given.input_map, signature.inputs),
        ("output", given.output_map, signature.outputs),
    ]
    for kind, mapped, specs in sides:
        for name in sorted(mapped.keys() - specs.keys()):
            cause = f"has no {kind} {name!r} for tensor {mapped[name]!r}; it has {list(specs)}"
            raise _fault(config, index, cause, f'"{name}"')
    for entry in model.input:
        if not entry.optional and entry.name not in given.input_map:
            raise _fault(config, index, f"needs input {entry.name!r}, which nothing feeds")
    if 0 < model.max_batch_size < config.max_batch_size:
        cause = f"has max_batch_size {model.max_batch_size}, below the ensemble's"
        raise _fault(config, index, f"{cause} {config.max_batch_size}")
    return signature


def _mismatch(tensor: str, taken: TensorSpec, given: TensorSpec, origin: str) -> str:
    """Models that batch can feed those that do not, and the reverse, so either shape may agree."""
    if taken.datatype != given.datatype:
        return f"tensor {tensor!r} as {taken.datatype}, but {origin} has it as {given.datatype}"
    if _agree(taken.shape, given.shape) or _agree(taken.dims, given.dims):
        return ""
    return f"tensor {tensor!r} in shape {list(taken.shape)}, but {origin} has {list(given.shape)}"


def _mismatch_of_images(tensor: str, given: TensorSpec, origin: str) -> str:
    if len(given.dims) == 1:
        return ""
    return f"tensor {tensor!r} as N images in shape [N], but {origin} has {list(given.shape)}"


def _agree(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))

"""Checking an ensemble's graph against the models of its steps, and planning how to run it."""

import graphlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.config.signature import Signature, TensorSpec
from serve_app.core.model_id import ModelId

INPUTS = -1
"""In place of a step's index, this means the ensemble's inputs, or its outermost scope."""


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
    """Whether the step's model runs sequences, so that the order of its requests matters."""
    scope: int
    """The step runs once per response of this decoupled step, or just once if this is INPUTS."""


@dataclass(frozen=True)
class Plan:
    steps: dict[int, Step]
    """The steps by their index in the config, each after those that feed it."""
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
                one, other = (self.steps[each[-1]].model.name for each in (lineage, deepest))
                why = "whose responses cannot be paired"
                raise ValueError(f"mixes the streams of {one!r} and {other!r}, {why}")
        return deepest[-1] if deepest else INPUTS

    def _lineage(self, index: int) -> list[int]:
        """The decoupled steps upstream of a step's outputs, outermost first."""
        if index == INPUTS:
            return []
        step = self.steps[index]
        upstream = self._lineage(step.scope)
        return [*upstream, index] if step.decoupled else upstream


class StepModel(NamedTuple):
    id: ModelId
    config: ModelConfig
    plan: Plan | None = None


def _step_label(config: ModelConfig, index: int) -> str:
    return f"step {index + 1} ({config.ensemble_scheduling.step[index].model_name})"


def _step_error(config: ModelConfig, index: int, cause: str, *path: str) -> ConfigError:
    model = config.ensemble_scheduling.step[index].model_name
    where = ["ensemble_scheduling", *["model_name"] * (index + 1), f'"{model}"', *path]
    return ConfigError(f"{_step_label(config, index)} {cause}", *where)


def _producers(config: ModelConfig) -> dict[str, TensorSource]:
    found = {entry.name: TensorSource(INPUTS, entry.name) for entry in config.input}
    for index, step in enumerate(config.ensemble_scheduling.step):
        for name, tensor in sorted(step.output_map.items()):
            if (other := found.get(tensor)) is not None:
                origin = "the client" if other.step == INPUTS else _step_label(config, other.step)
                cause = f"gives tensor {tensor!r}, which already comes from {origin}"
                raise _step_error(config, index, cause, f'"{tensor}"')
            found[tensor] = TensorSource(index, name)
    return found


def order_steps(config: ModelConfig) -> list[int]:
    """The steps' indices in running order. This checks everything that needs no other model."""
    steps = config.ensemble_scheduling.step
    if not steps:
        raise ConfigError("the ensemble has no step", "ensemble_scheduling")
    producers = _producers(config)
    feeders: dict[int, dict[int, str]] = {}
    for index, step in enumerate(steps):
        if not (step.model_name and step.input_map and step.output_map):
            raise _step_error(config, index, "needs a model_name, an input_map and an output_map")
        for tensor in sorted(step.input_map.values()):
            if tensor not in producers:
                cause = f"takes tensor {tensor!r}, which is no input, and which no step gives"
                raise _step_error(config, index, cause, f'"{tensor}"')
            feeders.setdefault(index, {})[producers[tensor].step] = tensor
    for entry in config.output:
        if producers.get(entry.name, TensorSource(INPUTS, "")).step == INPUTS:
            raise ConfigError(f"no step gives output {entry.name!r}", "output", f'"{entry.name}"')
    try:
        return [i for i in graphlib.TopologicalSorter(feeders).static_order() if i != INPUTS]
    except graphlib.CycleError as error:
        cycle = error.args[1]
        way = _step_label(config, cycle[0])
        for feeder, index in itertools.pairwise(cycle):
            way += f" -> {feeders[index][feeder]!r} -> {_step_label(config, index)}"
        raise _step_error(config, cycle[0], f"is in a cycle: {way}") from None


def plan_ensemble(config: ModelConfig, find: Callable[[str, str], StepModel]) -> Plan:
    """Plan an ensemble. `find` gives a model by name and version, or raises LookupError."""
    producers = _producers(config)
    ensemble = Signature(config)
    plan = Plan({}, {name: producers[name] for name in ensemble.outputs})
    offered = {name: _Offer(x, "the ensemble's input") for name, x in ensemble.inputs.items()}
    for index in order_steps(config):
        step = config.ensemble_scheduling.step[index]
        version = "" if step.model_version == -1 else str(step.model_version)
        try:
            model = find(step.model_name, version)
        except LookupError as error:
            raise _step_error(config, index, f"cannot run: {error.args[0]}") from None
        signature = _check_step(config, index, model.config)
        for name, tensor in step.input_map.items():
            if cause := _mismatch(tensor, signature, signature.inputs[name], offered[tensor]):
                raise _step_error(config, index, f"takes {cause}", f'"{tensor}"')
        for name, tensor in step.output_map.items():
            origin = _step_label(config, index)
            offered[tensor] = _Offer(signature.outputs[name], origin, signature.is_table)
        inputs = {name: producers[tensor] for name, tensor in step.input_map.items()}
        try:
            scope = plan.scope_of(list(inputs.values()))
        except ValueError as error:
            raise _step_error(config, index, str(error)) from None
        outputs = tuple(step.output_map)
        policy = model.config.model_transaction_policy
        decoupled = model.plan.decoupled if model.plan else policy.decoupled
        stateful = model.plan.stateful if model.plan else model.config.HasField("sequence_batching")
        plan.steps[index] = Step(model.id, version, inputs, outputs, decoupled, stateful, scope)
    for name, spec in ensemble.outputs.items():
        if cause := _mismatch(name, ensemble, spec, offered[name]):
            raise ConfigError(f"the ensemble gives {cause}", "output", f'"{name}"')
    try:
        plan.scope_of(list(plan.outputs.values()))
    except ValueError as error:
        raise ConfigError(f"the ensemble's output {error}", "output") from None
    return plan


def _check_step(config: ModelConfig, index: int, model: ModelConfig) -> Signature:
    step = config.ensemble_scheduling.step[index]
    signature = Signature(model)
    for kind, specs in (("input", signature.inputs), ("output", signature.outputs)):
        mapped = getattr(step, f"{kind}_map")
        for name in sorted(mapped.keys() - specs.keys()):
            cause = f"has no {kind} {name!r} for tensor {mapped[name]!r}; it has {list(specs)}"
            raise _step_error(config, index, cause, f'"{name}"')
    for entry in model.input:
        if not entry.optional and entry.name not in step.input_map:
            raise _step_error(config, index, f"needs input {entry.name!r}, which nothing feeds")
    if 0 < model.max_batch_size < config.max_batch_size:
        cause = f"has max_batch_size {model.max_batch_size}, below the ensemble's"
        raise _step_error(config, index, f"{cause} {config.max_batch_size}")
    return signature


class _Offer(NamedTuple):
    spec: TensorSpec
    origin: str
    is_of_table: bool = False


def _mismatch(tensor: str, taker: Signature, taken: TensorSpec, offer: _Offer) -> str:
    """Say how the two ends of a tensor disagree, or give "" if they agree."""
    produced, but = offer.spec, f"but {offer.origin} has"
    if taken.name in taker.image_inputs and produced.datatype == "BYTES":
        if len(produced.dims) == 1:
            return ""
        return f"tensor {tensor!r} as N images in shape [N], {but} {list(produced.shape)}"
    is_rounded = offer.is_of_table and (produced.datatype, taken.datatype) == ("FP64", "FP32")
    is_converted = is_rounded or taker.converts(taken, produced.datatype)
    if taken.datatype != produced.datatype and not is_converted:
        return f"tensor {tensor!r} as {taken.datatype}, {but} it as {produced.datatype}"
    if taker.is_flat_column(taken, produced.shape):
        return ""
    # Models that batch can feed those that do not, and the reverse, so either shape may agree.
    if _agree(taken.shape, produced.shape) or _agree(taken.dims, produced.dims):
        return ""
    return f"tensor {tensor!r} in shape {list(taken.shape)}, {but} {list(produced.shape)}"


def _agree(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))

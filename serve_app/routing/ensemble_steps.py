"""The tensors and parameters that pass between an ensemble's steps. Large tensors stay unread."""

from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np
from msgspec.structs import replace

from serve_app.config.model_config import ModelConfig
from serve_app.config.signature import Signature, TensorSpec, fits
from serve_app.core import parameters
from serve_app.core.errors import RequestError
from serve_app.core.messages import SEQUENCE_END, SEQUENCE_START, Parameters, Request, Response
from serve_app.core.tensors import Tensor
from serve_app.repository.ensemble_plan import INPUTS, Plan, Step, TensorSource
from serve_app.routing.served_model import Destination

_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
OUTPUTS = -2
"""Stands where a step's index does, for the making of the ensemble's own response."""
_DEFAULT_MAX_INFLIGHT = 64


class StepResult(msgspec.Struct):
    """The tensors that a step gave, or that the client sent."""

    tensors: dict[str, Tensor]
    batched: bool
    sequence: Parameters | None = None
    """The parameters by which a step starts and ends the sequences of the steps that it feeds."""
    is_of_table: bool = False


class StepGraph:
    """The steps of an ensemble that some `outputs` need, and the requests that they get."""

    def __init__(
        self,
        label: str,
        config: ModelConfig,
        plan: Plan,
        destinations: dict[int, Destination],
        outputs: tuple[str, ...],
    ) -> None:
        self._label = label
        self._signature = Signature(config)
        self._plan = plan
        self.destinations = destinations
        self.models = {index: each.model for index, each in destinations.items()}
        self.batched: bool = config.max_batch_size > 0
        scheduling = config.ensemble_scheduling
        self.max_inflight: int = scheduling.max_inflight_requests or _DEFAULT_MAX_INFLIGHT
        self.scopes: dict[int, dict[int, frozenset[int]]] = {INPUTS: {}}
        """For the request and each decoupled step: the steps that follow, with their feeders."""
        sources = [plan.outputs[name] for name in outputs]
        steps = _steps_needed(plan, sources)
        for index, step in steps.items():
            self._add(step.scope, index, step.inputs.values())
        self._add(plan.scope_of(sources), OUTPUTS, sources)
        fed = [source for step in steps.values() for source in step.inputs.values()]
        self._feeding_steps = {source.step for source in fed}
        uses = Counter((source.step, source.name) for source in (*fed, *sources))
        self._only_outputs = {
            name: source
            for name, source in zip(outputs, sources, strict=True)
            if uses[source.step, source.name] == 1
        }
        """The ensemble's outputs whose tensors have no other use."""
        self.stateful_steps = frozenset(index for index, step in steps.items() if step.stateful)
        self.streams_into_sequences = not self.stateful_steps <= self.scopes[INPUTS].keys()

    def _add(self, scope: int, index: int, sources: Iterable[TensorSource]) -> None:
        self.scopes.setdefault(scope, {})[index] = frozenset(source.step for source in sources)

    def request_for(
        self, index: int, parent: Request, root_request_id: int, results: Mapping[int, StepResult]
    ) -> Request:
        """The request for one step. `results` has those of the steps that feed it."""
        step, signature = self._plan.steps[index], self.models[index].signature
        request = replace(
            parent,
            inputs={},
            outputs=step.outputs,
            input_parameters=None,
            callers=(*parent.callers, self._label),
            root_request_id=root_request_id,
            by_reference=True,
            keep_on_gpu=parent.keep_on_gpu or index in self._feeding_steps,
            cancelled=False,
            holder=None,
        )
        if parent.cuda_outputs:
            request.cuda_outputs = {
                source.name: parent.cuda_outputs[name]
                for name, source in self._only_outputs.items()
                if source.step == index and name in parent.cuda_outputs
            }
        for name, source in step.inputs.items():
            result = results[source.step]
            if (tensor := result.tensors.get(source.name)) is not None:
                tensor = _adapt(tensor, result, signature.inputs[name])
                signature.check_tensor(name, tensor)
                request.inputs[name] = _read_only(tensor)
            if result.sequence:
                request.flags = 0
                parameters.apply_to_request(request, result.sequence)
        return request

    def result_of(self, index: int, response: Response) -> StepResult:
        signature = self.models[index].signature
        result = StepResult(
            response.outputs, signature.max_batch_size > 0, None, signature.is_table
        )
        if given := response.parameters:
            result.sequence = {key: given[key] for key in _SEQUENCE_PARAMETERS if key in given}
        return result

    def response_from(self, request: Request, results: Mapping[int, StepResult]) -> Response:
        outputs = {}
        sequence: Parameters = {}
        if not request.callers:  # Triton gives clients these with every ensemble's response.
            sequence["sequence_id"] = request.correlation_id
            sequence["sequence_start"] = bool(request.flags & SEQUENCE_START)
            sequence["sequence_end"] = bool(request.flags & SEQUENCE_END)
        for name in request.outputs:
            source = self._plan.outputs[name]
            result = results[source.step]
            sequence |= result.sequence or {}
            if (tensor := result.tensors.get(source.name)) is not None:
                outputs[name] = _adapt(tensor, result, self._signature.outputs[name])
        return Response(outputs, None, sequence or None)

    def step_error(self, index: int, error: RequestError) -> RequestError:
        return RequestError(f"step {self.models[index].name!r}: {error}", error.code)

    def ensemble_error(self, error: RequestError) -> RequestError:
        return RequestError(f"in ensemble {self._signature.model!r}, {error}", error.code)


def _steps_needed(plan: Plan, outputs: list[TensorSource]) -> dict[int, Step]:
    """The steps that lead to these outputs. A request for every output runs every step."""
    if len(outputs) == len(plan.outputs):
        return plan.steps
    needed = {source.step for source in outputs}
    for index, step in reversed(plan.steps.items()):
        if index in needed:
            needed.update(source.step for source in step.inputs.values())
    return {index: step for index, step in plan.steps.items() if index in needed}


def _read_only(tensor: Tensor) -> Tensor:
    """A read-only view, since in one process a step's write would change other steps' inputs."""
    if not isinstance(tensor, np.ndarray):
        return tensor
    view = tensor.view()
    view.setflags(write=False)
    return view


def _adapt(tensor: Tensor, origin: StepResult, spec: TensorSpec) -> Tensor:
    """Add or drop a batch dimension of 1, between a model that batches and one that does not.

    A table model's library chooses the precision of its outputs, so FP32 can be asked for here.
    """
    wants_fp32 = origin.is_of_table and spec.datatype == "FP32"
    if wants_fp32 and isinstance(tensor, np.ndarray) and tensor.dtype == np.float64:
        tensor = tensor.astype(np.float32)
    batched = len(spec.shape) > len(spec.dims)
    if batched == origin.batched:
        return tensor
    fitting = fits(tensor.shape, spec.dims)
    if batched and fitting:
        return tensor.reshape((1, *tensor.shape))
    if not batched and not fitting and tensor.shape[:1] == (1,):
        return tensor.reshape(tensor.shape[1:])
    return tensor

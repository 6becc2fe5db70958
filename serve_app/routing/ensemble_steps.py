"""What passes between an ensemble's steps. Large tensors do so by reference, unread."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from serve_app.config.signature import Signature, TensorSpec, fits
from serve_app.core import parameters
from serve_app.core.errors import RequestError
from serve_app.core.messages import (
    SEQUENCE_END,
    SEQUENCE_START,
    Parameters,
    Request,
    Response,
    failure,
)
from serve_app.core.tensors import Stored, Tensor
from serve_app.repository.ensemble_plan import Plan, Step
from serve_app.routing.data_plane import ServedModel

_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")


class Result(msgspec.Struct):
    """What a step gave, or the client."""

    tensors: dict[str, Tensor]
    batched: bool
    sequence: Parameters | None = None
    """The parameters by which a step starts and ends the sequences of what it feeds."""

    @classmethod
    def of(cls, response: Response, model: ServedModel) -> "Result":
        if response.error is not None:
            raise RequestError(str(response.error), response.error.code)
        said = response.parameters
        sequence = said and {key: said[key] for key in _SEQUENCE_PARAMETERS if key in said}
        return cls(response.outputs, model.signature.max_batch_size > 0, sequence)


class Pipeline(NamedTuple):
    label: str
    signature: Signature
    plan: Plan
    models: dict[int, ServedModel]
    """Of each step."""
    max_inflight: int

    def steps_for(self, request: Request) -> dict[int, Step]:
        """Those that its outputs need, or all if it wants every output."""
        plan = self.plan
        if len(request.outputs) == len(plan.outputs):
            return plan.steps
        needed = {plan.outputs[name].step for name in request.outputs}
        for index, step in reversed(plan.steps.items()):
            if index in needed:
                needed.update(source.step for source in step.inputs.values())
        return {index: step for index, step in plan.steps.items() if index in needed}

    def request_for(
        self, index: int, parent: Request, root_request_id: int, results: Mapping[int, Result]
    ) -> Request:
        """Of one step. `results` has those of the steps that feed it."""
        step, signature = self.plan.steps[index], self.models[index].signature
        request = replace(
            parent,
            inputs={},
            outputs=step.outputs,
            input_parameters=None,
            callers=(*parent.callers, self.label),
            root_request_id=root_request_id,
            by_reference=True,
            cancelled=False,
            holder=None,
        )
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

    def response_from(self, request: Request, results: Mapping[int, Result]) -> Response:
        outputs = {}
        sequence: Parameters = {}
        if not request.by_reference:  # Triton gives clients these with every ensemble's response.
            sequence["sequence_id"] = request.correlation_id
            sequence["sequence_start"] = bool(request.flags & SEQUENCE_START)
            sequence["sequence_end"] = bool(request.flags & SEQUENCE_END)
        for name in request.outputs:
            source = self.plan.outputs[name]
            result = results[source.step]
            sequence |= result.sequence or {}
            if (tensor := result.tensors.get(source.name)) is not None:
                outputs[name] = _adapt(tensor, result, self.signature.outputs[name])
        return Response(outputs, None, sequence or None)

    def failure(self, error: RequestError) -> Response:
        return failure(f"in ensemble {self.signature.model!r}, {error}", error.code)


def in_step(step: Step, error: RequestError) -> RequestError:
    return RequestError(f"step {step.model.name!r}: {error}", error.code)


def add_time(total: list[float], response: Response) -> None:
    """As in Triton, an ensemble's three stages are the sums of its steps'."""
    if (timing := response.timing) is not None:
        total[:] = total[0] + timing[1], total[1] + timing[2], total[2] + timing[3]


def _read_only(tensor: Tensor) -> Tensor:
    """In one process, a step that wrote to its input would change that of the others."""
    if isinstance(tensor, Stored):
        return tensor
    view = tensor.view()
    view.setflags(write=False)
    return view


def _adapt(tensor: Tensor, origin: Result, spec: TensorSpec) -> Tensor:
    """Between a model that batches and one that does not, a batch of one is implied."""
    batched = len(spec.shape) > len(spec.dims)
    if batched == origin.batched:
        return tensor
    fitting = fits(tensor.shape, spec.dims)
    if batched and fitting:
        return tensor.reshape((1, *tensor.shape))
    if not batched and not fitting and tensor.shape[:1] == (1,):
        return tensor.reshape(tensor.shape[1:])
    return tensor

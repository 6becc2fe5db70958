"""One request's way through an ensemble. Large tensors pass between steps by reference, unread.

Each step is a task that waits for its inputs. A decoupled step opens a scope for each of its
responses, in which the steps downstream of it run again.
"""

import asyncio
import contextlib
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from serve_app.awaiting import response_to, responses_to
from serve_app.data_plane import Model
from serve_app.errors import RequestError
from serve_app.log import for_client
from serve_app.messages import (
    SEQUENCE_END,
    SEQUENCE_START,
    Parameters,
    Request,
    Respond,
    Response,
    cancellation,
    failure,
    new_family,
)
from serve_app.protocol import parameters
from serve_app.repository.ensemble_plan import INPUTS, Plan, Source, Step
from serve_app.signature import Signature, TensorSpec, fits
from serve_app.tasks import spawn
from serve_app.tensors import Tensor, read_all

_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
_UNREAD_RESPONSES = 2


class Pipeline(NamedTuple):
    label: str
    signature: Signature
    plan: Plan
    models: dict[int, Model]
    """Of each step."""
    max_inflight: int


@dataclass(slots=True)
class _Result:
    """What a step gave, or the client."""

    tensors: dict[str, Tensor]
    batched: bool
    sequence: Parameters = field(default_factory=dict)
    """The parameters by which a step starts and ends the sequences of what it feeds."""

    @classmethod
    def of(cls, response: Response, model: Model) -> "_Result":
        if response.error is not None:
            raise RequestError(str(response.error), response.error.code)
        said = response.parameters or {}
        sequence = {key: said[key] for key in _SEQUENCE_PARAMETERS if key in said}
        return cls(response.outputs, model.signature.max_batch_size > 0, sequence)


@dataclass(slots=True)
class _Scope:
    """What follows from the request, or from one response of a decoupled step."""

    opener: int
    outer: "_Scope | None"
    turn: asyncio.Future[None] | None
    """Done when those before it are. What must happen in order waits for this."""
    last: bool = True
    """False while its step may yet open another."""
    results: dict[int, asyncio.Future[_Result]] = field(default_factory=dict)

    def result(self, step: int) -> asyncio.Future[_Result]:
        return (
            self.results[step]
            if step in self.results or not self.outer
            else self.outer.result(step)
        )

    @property
    def is_very_last(self) -> bool:
        return self.last and (self.outer is None or self.outer.is_very_last)


class Run:
    def __init__(
        self,
        pipeline: Pipeline,
        request: Request,
        respond: Respond,
        turn: asyncio.Future[None] | None,
    ) -> None:
        """`turn` is the `passed` of the request before this one in its sequence."""
        plan = pipeline.plan
        self._pipeline = pipeline
        self._request = request
        self._respond = respond
        self._turn = turn
        self._family = request.family or new_family()
        self._outputs = {name: plan.outputs[name] for name in request.outputs}
        self._output_scope = plan.scope_of(list(self._outputs.values()))
        whole = len(self._outputs) == len(plan.outputs)
        self._steps = plan.steps if whole else _needed_for(self._outputs, plan)
        stateful = {index: step for index, step in self._steps.items() if step.stateful}
        # The steps that are yet to get this request's part of their sequence.
        self._owed = {index for index, step in stateful.items() if step.scope == INPUTS}
        self._streams_into_sequences = len(stateful) > len(self._owed)
        self._final = Response()
        self._computing = [0.0, 0.0, 0.0]  # As in Triton, its stages are the sums of its steps'.
        self.passed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done when the next request of its sequence can no longer overtake it."""
        self.room = asyncio.Semaphore(_UNREAD_RESPONSES)
        self.task = spawn(self._run())

    def cancel(self) -> None:
        """Not before its sequences have the request, or they would go on as if it never was."""
        if not (self._owed and self._request.correlation_id):
            asyncio.get_running_loop().call_soon(self.task.cancel)

    def finish(self) -> None:
        input, infer, output = self._computing
        self._final.timing = (0, input, infer, output, "")
        self._respond(cancellation() if self.task.cancelled() else self._final)
        self._final = Response()
        if self._turn is None or self._turn.done():
            self._pass_turn()
        else:
            self._turn.add_done_callback(self._pass_turn)

    def _pass_turn(self, _: object = None) -> None:
        if not self.passed.done():
            self.passed.set_result(None)

    async def _run(self) -> None:
        signature = self._pipeline.signature
        given = _Result(self._request.inputs, signature.max_batch_size > 0)
        try:
            await self._run_scope(_Scope(INPUTS, None, self._turn), given)
        except Exception as raised:
            error: BaseException = raised
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            error = for_client(error)
            if self._final.outputs and self._output_scope != INPUTS:
                self._respond(replace(self._final, final=False))
            self._final = failure(f"in ensemble {signature.model!r}, {error}", error.code)

    async def _run_scope(self, scope: _Scope, given: _Result) -> None:
        loop = asyncio.get_running_loop()
        steps = {index: step for index, step in self._steps.items() if step.scope == scope.opener}
        scope.results = {index: loop.create_future() for index in (scope.opener, *steps)}
        scope.results[scope.opener].set_result(given)
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, step in steps.items():
                    tasks.create_task(self._run_step(index, step, scope))
                if scope.opener == self._output_scope:
                    await self._emit(scope)
            await _after(scope.turn)
        except Exception:
            await _after(scope.turn)  # What came before the error still reaches the client.
            raise
        finally:
            scope.results.clear()  # A traceback may hold the scope until the next collection.

    async def _run_step(self, index: int, step: Step, scope: _Scope) -> None:
        try:
            model = self._pipeline.models[index]
            request = await self._request_for(model, step, scope)
            if step.stateful:
                await _after(scope.turn)
                self._about_to_send(index)
            if step.decoupled:
                await self._stream(index, model, request, scope)
            else:
                response = await response_to(request, model)
                self._add_time(response)
                scope.results[index].set_result(_Result.of(response, model))
        except RequestError as error:
            raise RequestError(f"step {step.model.name!r}: {error}", error.code) from None

    def _add_time(self, response: Response) -> None:
        if response.timing is not None:
            self._computing = list(map(operator.add, self._computing, response.timing[1:4]))

    def _about_to_send(self, index: int) -> None:
        self._owed.discard(index)
        # The next request need not wait for the answer, which a stream may hold back until the end.
        if not self._owed and not self._streams_into_sequences:
            self._pass_turn()
        if self._request.cancelled:
            self.cancel()

    async def _stream(self, index: int, model: Model, request: Request, outer: _Scope) -> None:
        inflight = asyncio.Semaphore(self._pipeline.max_inflight)

        def done(_: object) -> None:
            inflight.release()
            request.acknowledge()

        scope, turn, responses = None, outer.turn, responses_to(request, model)
        async with asyncio.TaskGroup() as tasks, contextlib.aclosing(responses):
            async for response in responses:
                self._add_time(response)
                if response.error is not None:
                    await _after(turn)
                    cause = f"step {model.name!r}: {response.error}"
                    raise RequestError(cause, response.error.code)
                if response.outputs:
                    await inflight.acquire()
                    scope = _Scope(index, outer, turn, last=response.final)
                    turn = tasks.create_task(self._run_scope(scope, _Result.of(response, model)))
                    turn.add_done_callback(done)
                elif not response.final:
                    request.acknowledge()
                elif scope is not None:
                    scope.last = True

    async def _request_for(self, model: Model, step: Step, scope: _Scope) -> Request:
        request = replace(
            self._request,
            inputs={},
            outputs=step.outputs,
            input_parameters=None,
            callers=(*self._request.callers, self._pipeline.label),
            family=self._family,
            by_reference=True,
            cancelled=False,
            holder=None,
        )
        for name, source in step.inputs.items():
            result = await scope.result(source.step)
            if (tensor := result.tensors.get(source.name)) is not None:
                tensor = request.inputs[name] = _adapt(tensor, result, model.signature.inputs[name])
                model.signature.check_tensor(name, tensor)
            if result.sequence:
                request.flags = 0
                parameters.apply_to_request(request, result.sequence)
        return request

    async def _emit(self, scope: _Scope) -> None:
        request, outputs = self._request, {}
        sequence: Parameters = {}
        if not request.by_reference:  # Triton gives clients these with every ensemble's response.
            sequence["sequence_id"] = request.correlation_id
            sequence["sequence_start"] = bool(request.flags & SEQUENCE_START)
            sequence["sequence_end"] = bool(request.flags & SEQUENCE_END)
        for name, source in self._outputs.items():
            result = await scope.result(source.step)
            sequence |= result.sequence
            if (tensor := result.tensors.get(source.name)) is not None:
                outputs[name] = _adapt(tensor, result, self._pipeline.signature.outputs[name])
        if not request.by_reference:
            outputs = await read_all(outputs)
        if scope.outer is not None:
            await _after(scope.turn)
            await self.room.acquire()
        response = Response(outputs, None, sequence or None, final=scope.is_very_last)
        if response.final:
            self._final = response  # It waits for the other steps, which may yet fail.
        else:
            self._respond(response)


async def _after(turn: asyncio.Future[None] | None) -> None:
    if turn is not None and not turn.done():
        await asyncio.wait([turn])  # Unlike a plain await, this leaves it alone if cancelled.


def _adapt(tensor: Tensor, origin: _Result, spec: TensorSpec) -> Tensor:
    """Between a model that batches and one that does not, a batch of one is implied."""
    batched, fitting = len(spec.shape) > len(spec.dims), fits(tensor.shape, spec.dims)
    if batched and not origin.batched and fitting:
        return tensor.reshape((1, *tensor.shape))
    if origin.batched and not batched and not fitting and tensor.shape[:1] == (1,):
        return tensor.reshape(tensor.shape[1:])
    return tensor


def _needed_for(outputs: dict[str, Source], plan: Plan) -> dict[int, Step]:
    needed = {source.step for source in outputs.values()}
    for index, step in reversed(plan.steps.items()):
        if index in needed:
            needed.update(source.step for source in step.inputs.values())
    return {index: step for index, step in plan.steps.items() if index in needed}

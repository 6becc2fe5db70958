"""Runs an ensemble where its caller is. Large tensors pass between its steps by reference, unread.

Each step is a task that waits for its inputs. A decoupled step opens a scope for each of its
responses, in which the steps downstream of it run again.
"""

import asyncio
import contextlib
import dataclasses
from collections import ChainMap
from dataclasses import dataclass
from functools import partial

from serve_app.awaiting import response_to, responses_to
from serve_app.data_plane import DataPlane, Model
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
)
from serve_app.protocol import parameters
from serve_app.repository.config import ModelConfig
from serve_app.repository.ensemble_plan import INPUTS, Plan, Source, Step
from serve_app.signature import Signature, TensorSpec, fits
from serve_app.tasks import spawn
from serve_app.tensors import Tensor, read_all

_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
_UNREAD_RESPONSES = 2


@dataclass(slots=True)
class _Result:
    """What a step gave, or the client."""

    tensors: dict[str, Tensor]
    batched: bool
    parameters: Parameters | None = None
    last: bool = True
    """False while more may follow it from the same decoupled step."""

    @property
    def sequence(self) -> Parameters:
        """By these parameters a step starts and ends the sequences of what it feeds."""
        said = self.parameters or {}
        return {key: said[key] for key in _SEQUENCE_PARAMETERS if key in said}


_Results = ChainMap[int, asyncio.Future[_Result]]


class Ensemble:
    def __init__(self, config: ModelConfig, version: int, plan: Plan, plane: DataPlane) -> None:
        self.label = f"{config.name}:{version}"
        self.signature = Signature(config)
        self.plan = plan
        self.plane = plane
        self.max_inflight: int = config.ensemble_scheduling.max_inflight_requests or 64
        self._stateful = plan.stateful
        self._runs: dict[Request, _Run] = {}
        self._latest: dict[int | str, asyncio.Future[None]] = {}

    def _models(self) -> list[Model]:
        return [self.plane.find(step.model, step.version) for step in self.plan.steps.values()]

    @property
    def ready(self) -> bool:
        try:
            return all(model.ready for model in self._models())
        except RequestError:
            return False

    async def probe(self) -> bool:
        return self.ready and all(await asyncio.gather(*(m.probe() for m in self._models())))

    def submit(self, request: Request, respond: Respond) -> None:
        # Requests of one sequence take turns, or the steps before its model could reorder them.
        id = request.correlation_id if self._stateful else 0
        run = self._runs[request] = _Run(self, request, respond, self._latest.get(id))
        request.holder = self
        run.task.add_done_callback(lambda _: self._runs.pop(request).finish())
        if id:
            self._latest[id] = run.passed
            run.passed.add_done_callback(partial(self._forget, id))

    def _forget(self, id: int | str, passed: asyncio.Future[None]) -> None:
        if self._latest.get(id) is passed:
            del self._latest[id]

    def cancel(self, request: Request) -> None:
        if run := self._runs.get(request):
            run.task.cancel()

    def acknowledge(self, request: Request) -> None:
        if run := self._runs.get(request):
            run.room.release()


class _Run:
    """One request's way through the ensemble."""

    def __init__(
        self,
        ensemble: Ensemble,
        request: Request,
        respond: Respond,
        turn: asyncio.Future[None] | None,
    ) -> None:
        plan = ensemble.plan
        self._ensemble = ensemble
        self._request = request
        self._respond = respond
        self._outputs = {name: plan.outputs[name] for name in request.outputs}
        self._output_scope = plan.scope_of(list(self._outputs.values()))
        self._steps = plan.steps
        if len(self._outputs) < len(plan.outputs):
            self._steps = _needed_for(self._outputs, plan)
        self._final = Response()
        self._turn = turn
        self.passed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done when the next request of its sequence can no longer overtake it."""
        self._unsent = {index for index, step in self._steps.items() if step.stateful}
        self.room = asyncio.Semaphore(_UNREAD_RESPONSES)
        self.task = spawn(self._run())

    async def _run(self) -> None:
        given = _Result(self._request.inputs, self._ensemble.signature.max_batch_size > 0)
        try:
            await self._scope(INPUTS, given, ChainMap(), self._turn)
        except Exception as raised:
            error: BaseException = raised
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            error = for_client(error)
            if self._final.outputs and self._output_scope != INPUTS:
                self._respond(dataclasses.replace(self._final, final=False))
            self._final = failure(
                f"in ensemble {self._ensemble.signature.model!r}, {error}", error.code
            )

    def finish(self) -> None:
        self._respond(cancellation() if self.task.cancelled() else self._final)
        self._final = Response()
        if self._turn is None or self._turn.done():
            self._pass_turn()
        else:  # It failed while it waited.
            self._turn.add_done_callback(self._pass_turn)

    def _pass_turn(self, _: object = None) -> None:
        if not self.passed.done():
            self.passed.set_result(None)

    async def _scope(
        self, scope: int, given: _Result, outer: _Results, turn: asyncio.Future[None] | None
    ) -> None:
        """Run a scope's steps. What must happen in order waits for `turn`: for those before."""
        loop = asyncio.get_running_loop()
        steps = {index: step for index, step in self._steps.items() if step.scope == scope}
        results = outer.new_child({index: loop.create_future() for index in (scope, *steps)})
        results[scope].set_result(given)
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, step in steps.items():
                    tasks.create_task(self._step(index, step, results, turn))
                if scope == self._output_scope:
                    await self._emit(results, turn)
            await _after(turn)
        finally:
            results.maps[0].clear()  # A traceback may hold this until the next collection.

    async def _step(
        self, index: int, step: Step, results: _Results, turn: asyncio.Future[None] | None
    ) -> None:
        try:
            model = self._ensemble.plane.find(step.model, step.version)
            request = await self._request_for(model, step, results)
            if step.stateful:
                await _after(turn)
                # The next need not wait for the answer, which a stream may hold back until the end.
                self._unsent -= {index} if step.scope == INPUTS else set()
                if not self._unsent:
                    self._pass_turn()
            if step.decoupled:
                await self._stream(index, model, request, results, turn)
            else:
                results[index].set_result(_result(await response_to(request, model), model))
        except RequestError as error:
            raise RequestError(f"step {step.model!r}: {error}", error.code) from None

    async def _stream(
        self,
        index: int,
        model: Model,
        request: Request,
        results: _Results,
        turn: asyncio.Future[None] | None,
    ) -> None:
        inflight = asyncio.Semaphore(self._ensemble.max_inflight)

        def done(_: object) -> None:
            inflight.release()
            request.acknowledge()

        given, responses = None, responses_to(request, model)
        async with asyncio.TaskGroup() as tasks, contextlib.aclosing(responses):
            async for response in responses:
                if response.error is not None:
                    await _after(turn)  # What came before the error still reaches the client.
                    raise RequestError(
                        f"step {model.name!r}: {response.error}", response.error.code
                    )
                if response.outputs:
                    await inflight.acquire()
                    given = _result(response, model)
                    given.last = response.final
                    turn = tasks.create_task(self._scope(index, given, results, turn))
                    turn.add_done_callback(done)
                elif not response.final:
                    request.acknowledge()
                elif given is not None:
                    given.last = True

    async def _request_for(self, model: Model, step: Step, results: _Results) -> Request:
        outer = self._request
        request = Request(
            {},
            step.outputs,
            outer.id,
            outer.parameters,
            None,
            outer.correlation_id,
            outer.flags,
            outer.priority,
            outer.timeout_us,
            (*outer.callers, self._ensemble.label),
            by_reference=True,
        )
        for name, source in step.inputs.items():
            result = await results[source.step]
            if (tensor := result.tensors.get(source.name)) is not None:
                tensor = request.inputs[name] = _adapt(tensor, result, model.signature.inputs[name])
                model.signature.check_tensor(name, tensor)
            if sequence := result.sequence:
                request.flags = 0
                parameters.apply_to_request(request, sequence)
        return request

    async def _emit(self, results: _Results, turn: asyncio.Future[None] | None) -> None:
        request, outputs = self._request, {}
        sequence: Parameters = {}
        if not request.by_reference:  # Triton gives clients these with every ensemble's response.
            flags = bool(request.flags & SEQUENCE_START), bool(request.flags & SEQUENCE_END)
            sequence = dict(
                zip(_SEQUENCE_PARAMETERS, (request.correlation_id, *flags), strict=True)
            )
        for name, source in self._outputs.items():
            result = await results[source.step]
            sequence |= result.sequence
            if (tensor := result.tensors.get(source.name)) is not None:
                outputs[name] = _adapt(tensor, result, self._ensemble.signature.outputs[name])
        if not request.by_reference:
            outputs = await read_all(outputs)
        if self._output_scope != INPUTS:
            await _after(turn)
            await self.room.acquire()
        # The first entry of each scope is the response that opened it.
        if all(next(iter(scope.values())).result().last for scope in results.maps if scope):
            self._final = Response(outputs, None, sequence or None)
        else:
            self._respond(Response(outputs, None, sequence or None, final=False))


async def _after(turn: asyncio.Future[None] | None) -> None:
    if turn is not None and not turn.done():
        await asyncio.wait([turn])  # Unlike a plain await, this leaves it alone if cancelled.


def _result(response: Response, model: Model) -> _Result:
    if response.error is not None:
        raise RequestError(str(response.error), response.error.code)
    return _Result(response.outputs, model.signature.max_batch_size > 0, response.parameters)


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

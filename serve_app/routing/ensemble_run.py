"""One request's way through an ensemble that has streams or sequences.

Each step is a task that waits for its inputs. A decoupled step opens a scope for each of its
responses, in which the steps downstream of it run again.
"""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from serve_app.core.awaiting import response_to, responses_to
from serve_app.core.errors import RequestError
from serve_app.core.log import for_client
from serve_app.core.messages import Request, Respond, Response, cancellation, new_root_request_id
from serve_app.core.tasks import spawn
from serve_app.core.tensors import read_all
from serve_app.repository.ensemble_plan import INPUTS, Step, TensorSource
from serve_app.routing.data_plane import ServedModel
from serve_app.routing.ensemble_steps import Pipeline, Result, add_time, in_step

_UNREAD_RESPONSES = 2


@dataclass(slots=True)
class _Scope:
    """What follows from the request, or from one response of a decoupled step."""

    opener: int
    outer: "_Scope | None"
    turn: asyncio.Future[None] | None
    """Done when those before it are. What must happen in order waits for this."""
    last: bool = True
    """False while its step may yet open another."""
    results: dict[int, asyncio.Future[Result]] = field(default_factory=dict)

    def result(self, step: int) -> asyncio.Future[Result]:
        return (
            self.results[step]
            if step in self.results or not self.outer
            else self.outer.result(step)
        )

    async def results_for(self, sources: Iterable[TensorSource]) -> dict[int, Result]:
        return {source.step: await self.result(source.step) for source in sources}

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
        self._root_request_id = request.root_request_id or new_root_request_id()
        self._outputs = [plan.outputs[name] for name in request.outputs]
        self._output_scope = plan.scope_of(self._outputs)
        self._steps = pipeline.steps_for(request)
        stateful = {index: step for index, step in self._steps.items() if step.stateful}
        # The steps that are yet to get this request's part of their sequence.
        self._owed = {index for index, step in stateful.items() if step.scope == INPUTS}
        self._streams_into_sequences = len(stateful) > len(self._owed)
        self._final = Response()
        self._computing = [0.0, 0.0, 0.0]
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
        given = Result(self._request.inputs, signature.max_batch_size > 0)
        try:
            await self._run_scope(_Scope(INPUTS, None, self._turn), given)
        except Exception as raised:
            error: BaseException = raised
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if self._final.outputs and self._output_scope != INPUTS:
                self._respond(replace(self._final, final=False))
            self._final = self._pipeline.failure(for_client(error))

    async def _run_scope(self, scope: _Scope, given: Result) -> None:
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
            results = await scope.results_for(step.inputs.values())
            request = self._pipeline.request_for(
                index, self._request, self._root_request_id, results
            )
            del results
            if step.stateful:
                await _after(scope.turn)
                self._about_to_send(index)
            if step.decoupled:
                await self._stream(index, model, request, scope)
            else:
                response = await response_to(request, model)
                add_time(self._computing, response)
                scope.results[index].set_result(Result.of(response, model))
        except RequestError as error:
            raise in_step(step, error) from None

    def _about_to_send(self, index: int) -> None:
        self._owed.discard(index)
        # The next request need not wait for the answer, which a stream may hold back until the end.
        if not self._owed and not self._streams_into_sequences:
            self._pass_turn()
        if self._request.cancelled:
            self.cancel()

    async def _stream(
        self, index: int, model: ServedModel, request: Request, outer: _Scope
    ) -> None:
        inflight = asyncio.Semaphore(self._pipeline.max_inflight)

        def done(_: object) -> None:
            inflight.release()
            request.acknowledge()

        scope, turn, responses = None, outer.turn, responses_to(request, model)
        async with asyncio.TaskGroup() as tasks, contextlib.aclosing(responses):
            async for response in responses:
                add_time(self._computing, response)
                if response.error is not None:
                    await _after(turn)
                    raise in_step(self._steps[index], response.error)
                if response.outputs:
                    await inflight.acquire()
                    scope = _Scope(index, outer, turn, last=response.final)
                    turn = tasks.create_task(self._run_scope(scope, Result.of(response, model)))
                    turn.add_done_callback(done)
                elif not response.final:
                    request.acknowledge()
                elif scope is not None:
                    scope.last = True

    async def _emit(self, scope: _Scope) -> None:
        results = await scope.results_for(self._outputs)
        response = self._pipeline.response_from(self._request, results)
        if not self._request.by_reference:
            response.outputs = await read_all(response.outputs)
        if scope.outer is not None:
            await _after(scope.turn)
            await self.room.acquire()
        response.final = scope.is_very_last
        if response.final:
            self._final = response  # It waits for the other steps, which may yet fail.
        else:
            self._respond(response)


async def _after(turn: asyncio.Future[None] | None) -> None:
    if turn is not None and not turn.done():
        await asyncio.wait([turn])  # Unlike a plain await, this leaves it alone if cancelled.

"""One request's way through an ensemble.

A step is sent as soon as the steps that feed it have answered. A decoupled step opens a *scope* for
each of its responses, in which the steps downstream of it run again. Scopes work side by side, but
finish in order: only the oldest may answer the caller, fail, or send to a sequence model.

It all runs in callbacks, because a task for each step would cost more than a small step does.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from serve_app.core.errors import RequestError
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.log import for_client
from serve_app.core.messages import Request, Respond, Response, cancellation, new_root_request_id
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Stored, read_all
from serve_app.repository.ensemble_plan import INPUTS
from serve_app.routing.ensemble_steps import OUTPUTS, StepGraph, StepResult

_MAX_UNREAD_RESPONSES = 2


class _Scope(msgspec.Struct, eq=False):
    """The steps that follow from the request, or from one response of a decoupled step."""

    unsent: dict[int, frozenset[int]]
    """Each step that is yet to be sent, with the steps that feed it."""
    results: dict[int, StepResult]
    """The results of its own steps, and of the scopes around it."""
    parent: "_Stream | None" = None
    is_last: bool = True
    """False while its decoupled step may still open another scope."""
    running: dict[int, Request] = msgspec.field(default_factory=dict)
    streams: "dict[int, _Stream]" = msgspec.field(default_factory=dict)
    response: Response | None = None
    """What it has for the ensemble's caller, until that can be sent."""
    error: RequestError | None = None

    def ends_the_ensemble(self) -> bool:
        return self.is_last and (self.parent is None or self.parent.scope.ends_the_ensemble())


class _Stream(msgspec.Struct, eq=False):
    """A request to a decoupled step, and what follows from its responses."""

    scope: _Scope
    index: int
    request: Request
    backlog: deque[Response] = msgspec.field(default_factory=deque)
    """The responses that `max_inflight_requests` keeps from having a scope."""
    children: deque[_Scope] = msgspec.field(default_factory=deque)


class EnsembleExecution:
    previous: asyncio.Future[None] | None = None
    """In a sequence, the `handed_on` of the request before this one."""
    handed_on: asyncio.Future[None] | None = None
    """In a sequence, done when the next request can no longer overtake this one."""

    def __init__(self, graph: StepGraph, request: Request, respond: Respond) -> None:
        self._graph = graph
        self._request = request
        self._respond: Respond | None = respond
        self._root_request_id = request.root_request_id or new_root_request_id()
        self._root = _Scope(dict(graph.scopes[INPUTS]), {})
        self._events: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._final: Response | None = None
        """The last response waits for the other steps, which may yet fail."""
        self._unread = 0
        self._input_s = self._infer_s = self._output_s = 0.0

    def start(self) -> None:
        if self.previous is not None:
            self.previous.add_done_callback(lambda _: self._handle(self._hand_on))
        inputs = StepResult(self._request.inputs, self._graph.batched)
        self._handle(self._add_result, self._root, INPUTS, inputs)

    def cancel(self) -> None:
        self._handle(self._cancel)

    def acknowledge(self) -> None:
        self._handle(self._acknowledge)

    def _handle(self, event: Callable[..., object], *args: Any) -> None:
        """Take events one at a time, since a step may answer before its `submit` returns."""
        events = self._events
        events.append((event, args))
        if len(events) > 1:
            return
        while events:
            event, args = events[0]
            try:
                event(*args)
                if self._respond and self._is_oldest(self._root) and self._advance(self._root):
                    self._finish(self._final or Response())
            except Exception as error:
                self._fail(for_client(error))
            events.popleft()

    # Sending steps, and taking their answers.

    def _add_result(self, scope: _Scope, index: int, result: StepResult) -> None:
        scope.results[index] = result
        for stream in scope.streams.values():
            for child in stream.children:
                self._add_result(child, index, result)
        self._send_ready_steps(scope)

    def _send_ready_steps(self, scope: _Scope) -> None:
        answered, stateful = scope.results.keys(), self._graph.stateful_steps
        for index in [index for index, feeders in scope.unsent.items() if answered >= feeders]:
            if index in stateful and not self._is_oldest(scope):
                continue
            del scope.unsent[index]
            if index == OUTPUTS:
                self._make_response(scope)
                continue
            try:
                request = self._graph.request_for(
                    index, self._request, self._root_request_id, scope.results
                )
            except RequestError as error:
                self._abort(scope, self._graph.step_error(index, error))
                return
            model, servable = self._graph.destinations[index]
            scope.running[index] = request
            if model.decoupled:
                scope.streams[index] = _Stream(scope, index, request)
            servable.submit(request, partial(self._handle, self._step_answered, scope, index))

    def _step_answered(self, scope: _Scope, index: int, response: Response) -> None:
        if index not in scope.running:  # The scope was aborted.
            return
        if response.final:
            del scope.running[index]
        if (timing := response.timing) is not None:  # As in Triton, the steps' times add up.
            self._input_s += timing[1]
            self._infer_s += timing[2]
            self._output_s += timing[3]
        if index in scope.streams:
            scope.streams[index].backlog.append(response)
            self._open_scopes(scope.streams[index])
        else:
            self._take_response(scope, index, response)

    def _take_response(self, scope: _Scope, index: int, response: Response) -> None:
        if response.error is None:
            self._add_result(scope, index, self._graph.result_of(index, response))
        else:
            self._abort(scope, self._graph.step_error(index, response.error))

    def _open_scopes(self, stream: _Stream) -> None:
        backlog, children = stream.backlog, stream.children
        while backlog and (len(children) < self._graph.max_inflight or not backlog[0].outputs):
            response = backlog.popleft()
            if response.outputs or response.error:
                unsent = dict(self._graph.scopes.get(stream.index, {}))
                children.append(_Scope(unsent, dict(stream.scope.results), stream, response.final))
                self._take_response(children[-1], stream.index, response)
            elif not response.final:
                stream.request.acknowledge()
            elif children:
                children[-1].is_last = True

    def _make_response(self, scope: _Scope) -> None:
        response = self._graph.response_from(self._request, scope.results)
        kinds = set(map(type, response.outputs.values()))
        leaves_store = Stored in kinds and not self._request.by_reference
        leaves_gpu = DeviceTensor in kinds and not self._request.keep_on_gpu
        if leaves_store or leaves_gpu:
            scope.running[OUTPUTS] = Request({})  # It keeps the scope open during the read.
            spawn(self._read_outputs(scope, response))
        else:
            scope.response = response

    async def _read_outputs(self, scope: _Scope, response: Response) -> None:
        try:
            response.outputs = await read_all(response.outputs)
        except RequestError as error:
            self._handle(self._abort, scope, for_client(error))
        else:
            scope.response = response
            self._handle(scope.running.pop, OUTPUTS, None)

    # What must happen in order.

    def _is_oldest(self, scope: _Scope) -> bool:
        if scope.parent is None:
            return self.previous is None or self.previous.done()
        return scope.parent.children[0] is scope and self._is_oldest(scope.parent.scope)

    def _advance(self, scope: _Scope) -> bool:
        """Do what a scope may only do as the oldest. Gives whether it has finished."""
        if self._graph.stateful_steps:
            self._send_ready_steps(scope)
            self._hand_on()
        if scope.error is not None:
            self._fail(scope.error)
            return False
        if scope.streams:
            for stream in list(scope.streams.values()):
                self._advance_stream(stream)
        if scope.response is not None:
            if scope.ends_the_ensemble():
                self._final, scope.response = scope.response, None
            elif self._unread < _MAX_UNREAD_RESPONSES:
                self._send_early(scope.response)
                scope.response = None
        return not (scope.unsent or scope.running or scope.streams or scope.response)

    def _advance_stream(self, stream: _Stream) -> None:
        while stream.children and self._advance(stream.children[0]) and self._respond:
            stream.children.popleft()
            stream.request.acknowledge()
            self._open_scopes(stream)
        if not stream.children and stream.index not in stream.scope.running:
            stream.scope.streams.pop(stream.index, None)

    def _send_early(self, response: Response) -> None:
        if self._respond is not None:
            response.final = False
            self._unread += 1
            self._respond(response)

    def _acknowledge(self) -> None:
        self._unread -= 1

    def _owes_sequences(self) -> bool:
        """Whether a sequence model that runs once for each request has yet to get this one."""
        return not self._graph.stateful_steps.isdisjoint(self._root.unsent)

    def _hand_on(self) -> None:
        """Let the sequence's next request go on, which need not wait for this one's answer."""
        if self.handed_on is None or self.handed_on.done() or not self._is_oldest(self._root):
            return
        sent_to_all = not (self._owes_sequences() or self._graph.streams_into_sequences)
        if sent_to_all or self._respond is None:
            self.handed_on.set_result(None)
        if self._request.cancelled:
            self._cancel()

    # Ending.

    def _cancel(self) -> None:
        """Cancel, but only once its sequence models have the request, or they would skip it."""
        if not (self._request.correlation_id and self._owes_sequences()):
            self._finish(cancellation())

    def _abort(self, scope: _Scope, error: RequestError | None) -> None:
        """Stop a scope's work. Its error reaches the caller after the older scopes' responses."""
        running, streams = scope.running, scope.streams
        scope.unsent, scope.results, scope.running, scope.streams = {}, {}, {}, {}
        scope.response, scope.error = None, error
        for stream in streams.values():
            stream.backlog.clear()
            while stream.children:
                self._abort(stream.children.pop(), None)
        for request in running.values():
            request.cancel()

    def _fail(self, error: RequestError) -> None:
        if self._final is not None and OUTPUTS not in self._graph.scopes[INPUTS]:
            self._send_early(self._final)  # It is one of a stream's responses like any other.
        self._finish(Response(error=self._graph.ensemble_error(error)))

    def _finish(self, response: Response) -> None:
        respond, self._respond, self._final = self._respond, None, None
        if respond is not None:
            self._abort(self._root, None)
            self._hand_on()
            response.timing = (0, self._input_s, self._infer_s, self._output_s, "")
            respond(response)

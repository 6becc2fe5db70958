"""One request's way through an ensemble that has neither streams nor sequences.

Each step runs once, from the callback of the last that feeds it. The tasks of `ensemble_run`, which
the other ensembles need, would cost more than all three steps of a small pipeline.
"""

from functools import partial

from serve_app.core.errors import RequestError
from serve_app.core.log import for_client
from serve_app.core.messages import Request, Respond, Response, cancellation, new_root_request_id
from serve_app.core.tasks import spawn
from serve_app.core.tensors import Stored, read_all
from serve_app.repository.ensemble_plan import INPUTS, Plan
from serve_app.routing.ensemble_steps import Pipeline, Result, add_time, in_step


class Graph:
    """Which steps wait for which."""

    def __init__(self, plan: Plan) -> None:
        self.feeders = {
            index: frozenset({source.step for source in step.inputs.values()} or {INPUTS})
            for index, step in plan.steps.items()
        }
        self.followers = {
            index: [later for later, feeders in self.feeders.items() if index in feeders]
            for index in (INPUTS, *plan.steps)
        }


class Pass:
    def __init__(
        self, pipeline: Pipeline, graph: Graph, request: Request, respond: Respond
    ) -> None:
        self._pipeline = pipeline
        self._graph = graph
        self._request = request
        self._respond: Respond | None = respond
        self._root_request_id = request.root_request_id or new_root_request_id()
        self._unsent = set(pipeline.steps_for(request))
        self._sent: dict[int, Request] = {}
        self._results = {INPUTS: Result(request.inputs, pipeline.signature.max_batch_size > 0)}
        self._computing = [0.0, 0.0, 0.0]

    def start(self) -> None:
        self._go_on_from(INPUTS)

    def cancel(self) -> None:
        self._finish(cancellation())

    def _go_on_from(self, done: int) -> None:
        """A step may answer, and so end the pass, before its `submit` returns."""
        pipeline, results = self._pipeline, self._results
        for index in self._graph.followers[done]:
            if index in self._unsent and results.keys() >= self._graph.feeders[index]:
                self._unsent.remove(index)
                try:
                    request = pipeline.request_for(
                        index, self._request, self._root_request_id, results
                    )
                except Exception as error:
                    self._fail(index, for_client(error))
                    return
                self._sent[index] = request
                pipeline.models[index].submit(request, partial(self._answered, index))
        if results and not (self._unsent or self._sent):
            self._conclude()

    def _answered(self, index: int, response: Response) -> None:
        if self._sent.pop(index, None) is None:
            return
        add_time(self._computing, response)
        if response.error is not None:
            self._fail(index, response.error)
        else:
            self._results[index] = Result.of(response, self._pipeline.models[index])
            self._go_on_from(index)

    def _fail(self, index: int, error: RequestError) -> None:
        self._finish(self._pipeline.failure(in_step(self._pipeline.plan.steps[index], error)))

    def _conclude(self) -> None:
        response = self._pipeline.response_from(self._request, self._results)
        self._results.clear()
        if not self._request.by_reference and Stored in map(type, response.outputs.values()):
            spawn(self._read_then_finish(response))
        else:
            self._finish(response)

    async def _read_then_finish(self, response: Response) -> None:
        try:
            response.outputs = await read_all(response.outputs)
        except RequestError as error:
            response = self._pipeline.failure(error)
        self._finish(response)

    def _finish(self, response: Response) -> None:
        respond, self._respond = self._respond, None
        self._unsent.clear()
        self._results.clear()
        sent, self._sent = self._sent, {}
        for request in sent.values():
            request.cancel()
        if respond is not None:
            input, infer, output = self._computing
            response.timing = (0, input, infer, output, "")
            respond(response)

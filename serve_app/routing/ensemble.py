"""An ensemble as a servable. It runs where its caller is, over that caller's other models."""

import asyncio
from functools import partial

from serve_app.config.model_config import ModelConfig
from serve_app.config.signature import Signature
from serve_app.core.messages import Request, Respond, Response
from serve_app.repository.ensemble_plan import Plan
from serve_app.routing.data_plane import ServedModel
from serve_app.routing.ensemble_pass import Graph, Pass
from serve_app.routing.ensemble_run import Run
from serve_app.routing.ensemble_steps import Pipeline

_DEFAULT_MAX_INFLIGHT = 64


class Ensemble:
    def __init__(
        self, label: str, config: ModelConfig, plan: Plan, models: dict[int, ServedModel]
    ) -> None:
        """It keeps to these `models`, so a request never meets a mix of two loads."""
        self.models = models
        inflight = config.ensemble_scheduling.max_inflight_requests or _DEFAULT_MAX_INFLIGHT
        self._pipeline = Pipeline(label, Signature(config), plan, models, inflight)
        self._stateful = plan.stateful
        self._graph = None if plan.stateful or plan.decoupled else Graph(plan)
        self._runs: dict[Request, Run | Pass] = {}
        self._ended: asyncio.Event | None = None
        self._latest: dict[int | str, asyncio.Future[None]] = {}

    @property
    def ready(self) -> bool:
        return all(model.ready for model in self.models.values())

    async def probe(self) -> bool:
        return all(await asyncio.gather(*(model.probe() for model in self.models.values())))

    def take_turns_with(self, predecessor: "Ensemble") -> None:
        self._latest = predecessor._latest

    async def finished(self) -> None:
        """Waits until it has no request."""
        if self._runs:
            self._ended = asyncio.Event()
            await self._ended.wait()

    def submit(self, request: Request, respond: Respond) -> None:
        request.holder = self
        if self._graph is None:
            self._start_run(request, respond)
        else:
            respond = partial(self._passed, request, respond)
            run = self._runs[request] = Pass(self._pipeline, self._graph, request, respond)
            run.start()

    def _passed(self, request: Request, respond: Respond, response: Response) -> None:
        self._remove(request)
        respond(response)

    def _remove(self, request: Request) -> None:
        del self._runs[request]
        if self._ended is not None and not self._runs:
            self._ended.set()

    def _start_run(self, request: Request, respond: Respond) -> None:
        # Requests of one sequence take turns, or the steps before its model could reorder them.
        id = request.correlation_id if self._stateful else 0
        run = self._runs[request] = Run(self._pipeline, request, respond, self._latest.get(id))
        run.task.add_done_callback(lambda _: self._remove(request))
        run.task.add_done_callback(lambda _: run.finish())
        if id:
            self._latest[id] = run.passed
            run.passed.add_done_callback(partial(self._forget, id))

    def _forget(self, id: int | str, passed: asyncio.Future[None]) -> None:
        if self._latest.get(id) is passed:
            del self._latest[id]

    def cancel(self, request: Request) -> None:
        if run := self._runs.get(request):
            run.cancel()

    def acknowledge(self, request: Request) -> None:
        if isinstance(run := self._runs.get(request), Run):
            run.room.release()

"""An ensemble as a servable. It runs in its caller's process, over that caller's other models."""

import asyncio
from functools import lru_cache, partial

from serve_app.config.model_config import ModelConfig
from serve_app.core.messages import Request, Respond, Response
from serve_app.core.tasks import Notifier
from serve_app.repository.ensemble_plan import Plan
from serve_app.routing.ensemble_execution import EnsembleExecution
from serve_app.routing.ensemble_steps import StepGraph
from serve_app.routing.served_model import Destination


class Ensemble:
    def __init__(
        self, label: str, config: ModelConfig, plan: Plan, steps: dict[int, Destination]
    ) -> None:
        """`steps` has one for each step, and never changes, so no request meets two loads."""
        self.models = {index: each.model for index, each in steps.items()}
        self.latest_in_sequence: dict[tuple[str, int | str], asyncio.Future[None]] = {}
        """By sequence, done when its next request may go on. A reloaded ensemble shares these."""
        self._graph_for = lru_cache(maxsize=64)(partial(StepGraph, label, config, plan, steps))
        self._stateful = plan.stateful
        self._executions: dict[Request, EnsembleExecution] = {}
        self._changed = Notifier()

    @property
    def ready(self) -> bool:
        return all(model.ready for model in self.models.values())

    async def probe(self) -> bool:
        return all(await asyncio.gather(*(model.probe() for model in self.models.values())))

    def sees_gpu(self, gpu: str) -> bool:
        return all(model.sees_gpu(gpu) for model in self.models.values())

    async def drained(self) -> None:
        await self._changed.wait_until(lambda: not self._executions)

    def submit(self, request: Request, respond: Respond) -> None:
        respond = partial(self._respond, request, respond)
        execution = EnsembleExecution(self._graph_for(request.outputs), request, respond)
        self._executions[request] = execution
        request.holder = self
        if self._stateful and request.correlation_id:
            self._keep_in_order((request.key, request.correlation_id), execution)
        execution.start()

    def _keep_in_order(self, id: tuple[str, int | str], execution: EnsembleExecution) -> None:
        """The steps before a sequence model could otherwise reorder the sequence's requests."""
        latest = self.latest_in_sequence

        def forget(handed_on: asyncio.Future[None]) -> None:
            if latest.get(id) is handed_on:
                del latest[id]

        execution.previous = latest.get(id)
        execution.handed_on = latest[id] = asyncio.get_running_loop().create_future()
        execution.handed_on.add_done_callback(forget)

    def _respond(self, request: Request, respond: Respond, response: Response) -> None:
        if response.final:
            del self._executions[request]
            self._changed.notify()
        respond(response)

    def cancel(self, request: Request) -> None:
        if execution := self._executions.get(request):
            execution.cancel()

    def acknowledge(self, request: Request) -> None:
        if execution := self._executions.get(request):
            execution.acknowledge()

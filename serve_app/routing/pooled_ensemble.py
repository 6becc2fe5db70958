"""An ensemble whose steps share a pool: a request goes there whole, or else step by step.

Whole, it makes one trip. But it can then neither move to another replica nor outlive this one,
since its first steps may have run. So the pool gets only as many whole as it answers in a moment.
The others would wait there anyway, and lose little by going step by step.
"""

import asyncio
from functools import partial
from time import monotonic
from typing import Protocol

from serve_app.core.messages import Request, Respond, Response, Servable

_PERIOD_S = 0.25


class EnsembleServable(Servable, Protocol):
    def sees_gpu(self, gpu: str) -> bool: ...

    async def drained(self) -> None:
        """Wait until it has no requests. It has been replaced, and gets no more."""


class PooledEnsemble:
    def __init__(self, whole: EnsembleServable, by_steps: EnsembleServable) -> None:
        self._whole, self._by_steps = whole, by_steps
        self._sent_whole: dict[Request, float] = {}
        """With the time of each, from the oldest."""
        self._unanswered = self._answers = self._answers_before = 0
        self._period_began = 0.0

    @property
    def ready(self) -> bool:
        return self._whole.ready

    async def probe(self) -> bool:
        return await self._whole.probe()

    def sees_gpu(self, gpu: str) -> bool:
        return self._whole.sees_gpu(gpu)

    async def drained(self) -> None:
        await asyncio.gather(self._whole.drained(), self._by_steps.drained())

    def submit(self, request: Request, respond: Respond) -> None:
        now, respond = monotonic(), partial(self._respond, request, respond)
        self._unanswered += 1
        if not request.standby and self._has_room(now):
            self._sent_whole[request] = now
            self._whole.submit(request, respond)
        else:
            request.standby = True  # The steps' windows do not count those that were sent whole.
            self._by_steps.submit(request, respond)

    def _has_room(self, now: float) -> bool:
        if (age_s := now - self._period_began) > _PERIOD_S:
            self._answers_before = self._answers if age_s < 2 * _PERIOD_S else 0
            self._period_began, self._answers = now, 0
        for oldest in self._sent_whole.values():
            window = max(self._answers, self._answers_before)
            return len(self._sent_whole) < window and now - oldest < 2 * _PERIOD_S
        return True

    def _respond(self, request: Request, respond: Respond, response: Response) -> None:
        if response.final:
            self._sent_whole.pop(request, None)
            self._unanswered -= 1
            self._answers += self._unanswered > 0  # A lone request says nothing of a crowd.
        respond(response)

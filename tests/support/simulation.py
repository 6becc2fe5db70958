"""Schedulers under a clock and a model that move only when a test says so."""

import asyncio
import time
from collections import defaultdict
from unittest import mock

import numpy as np

from serve_app.core.messages import Request


class Simulation:
    """Callers that note what they are told."""

    def __init__(self):
        self.now = 1000.0
        self.requests = []
        self.responses = defaultdict(list)
        """By the request's number, which is its place in `requests`."""

    def run(self, scenario):
        """An exception in a callback fails the test, where the loop would only log it."""
        faults = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
            await scenario

        with mock.patch.object(time, "monotonic", lambda: self.now):
            asyncio.run(main())
        assert not faults

    def submit(self, servable, value=None, shape=(1, 1), **fields):
        """Its input X is full of `value`, or else of its number."""
        number = len(self.requests)
        inputs = {"X": np.full(shape, number if value is None else value, np.int32)}
        request = Request(inputs, **{"outputs": ("Y",), "id": str(number), **fields})
        self.requests.append(request)

        def respond(response):
            self.responses[number].append(response)
            if not response.final:
                asyncio.get_running_loop().call_soon(request.acknowledge)

        servable.submit(request, respond)

    def cancel(self, choice):
        if self.requests:
            self.requests[choice % len(self.requests)].cancel()

    async def turn(self, times=1, seconds=0):
        self.now += seconds
        for _ in range(times):
            await asyncio.sleep(0)

    async def finish(self, work):
        """Calls `work` until every request has ended. Gives the one final response of each."""
        numbers = range(len(self.requests))
        for _ in range(500):
            if all(any(each.final for each in self.responses[n]) for n in numbers):
                break
            work()
            await self.turn(3, seconds=1)
        work()
        await self.turn(10)  # For a response too many to show.
        for number in numbers:
            finals = [response.final for response in self.responses[number]]
            assert finals == [False] * (len(finals) - 1) + [True], f"request {number}"
        return [self.responses[number][-1] for number in numbers]


class HeldInstances:
    """Each runs its batch when the test lets it."""

    def __init__(self):
        self._held = []

    def run(self, work, is_quick):
        self._held.append(work)

    def report(self, callback, may_run_loop):
        asyncio.get_running_loop().call_soon(callback)

    def release(self, choice=0):
        if self._held:
            self._held.pop(choice % len(self._held))()


class HeldModel:
    """A servable that answers at once or when told, with what `answers` yields for a request."""

    def __init__(self, answers, at_once=lambda request: False):
        self._answers, self._at_once = answers, at_once
        self.held = []

    def submit(self, request, respond):
        if self._at_once(request):
            for response in self._answers(request):
                respond(response)
        else:
            self.held.append((self._answers(request), respond))

    def release(self, choice=0):
        """One response."""
        if self.held:
            answers, respond = entry = self.held[choice % len(self.held)]
            if (response := next(answers)).final:
                self.held.remove(entry)
            respond(response)

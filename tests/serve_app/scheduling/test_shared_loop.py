"""An instance that runs the event loop between executions, and the backup that relieves it."""

import asyncio
import threading
from concurrent.futures import Future

import pytest

from serve_app.core.messages import Response
from serve_app.scheduling.instance import wait_for_response
from serve_app.scheduling.shared_loop import LoopInstance, SharedLoop


class Harness:
    def __init__(self):
        self.loop = SharedLoop()

        async def make():
            return LoopInstance(self.loop)

        self.instance = asyncio.run_coroutine_threadsafe(make(), self.loop).result(60)

    def execute(self, work, is_quick=True):
        """Gives the work's result, and the name of the thread on which the loop learned of it."""
        outcome = Future()

        def run():
            result = work()
            tell = lambda: outcome.set_result((result, threading.current_thread().name))  # noqa: E731
            self.instance.report(tell, may_run_loop=True)

        self.loop.call_soon_threadsafe(self.instance.run, run, is_quick)
        return outcome


@pytest.fixture
def harness():
    harness = Harness()
    harness.execute(lambda: None).result(60)
    yield harness
    harness.loop.call_soon_threadsafe(harness.instance.stop)


@pytest.mark.parametrize(("is_quick", "runs_loop"), [(True, "instance"), (False, "loop")])
def test_the_model_keeps_its_thread_which_runs_the_loop_only_after_quick_work(
    harness, is_quick, runs_loop
):
    def work():
        asyncio.run(asyncio.sleep(0))  # It would refuse to, inside a running loop.
        return threading.current_thread().name

    assert harness.execute(work, is_quick).result(60) == ("instance", runs_loop)


def test_timers_fire_while_work_that_was_to_be_quick_blocks(harness):
    fired = threading.Event()

    def start_timer():
        harness.loop.call_later(0.05, fired.set)

    harness.loop.before_leaving = start_timer
    assert harness.execute(lambda: fired.wait(60)).result(90)[0]


def test_work_may_block_on_the_loop(harness):
    def work():
        return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "slept"), harness.loop).result(60)

    assert harness.execute(work).result(90) == ("slept", "instance")


@pytest.mark.parametrize("inside_own_loop", [False, True])
def test_a_call_to_another_model_is_answered(harness, inside_own_loop):
    def start(respond):
        def answer():
            respond(Response(parameters={"thread": threading.current_thread().name}))

        harness.loop.call_soon_threadsafe(harness.loop.call_later, 0.02, answer)

    async def call():
        return wait_for_response(start)

    work = (lambda: asyncio.run(call())) if inside_own_loop else lambda: wait_for_response(start)
    response, _ = harness.execute(work).result(60)
    assert response.parameters == {"thread": "loop" if inside_own_loop else "instance"}


def test_no_callback_is_lost_while_the_threads_take_turns(harness):
    ticks = []
    for number in range(3000):
        outcome = harness.execute(lambda number=number: number, is_quick=number % 7 < 4)
        harness.loop.call_soon_threadsafe(ticks.append, number)
        assert outcome.result(60)[0] == number
    harness.execute(lambda: None).result(60)
    assert ticks == list(range(3000))

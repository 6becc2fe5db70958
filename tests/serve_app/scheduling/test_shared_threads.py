"""A pool's threads, on the loop that its instances take turns at."""

import asyncio
import random
import threading
import time
from concurrent.futures import Future

import pytest

from serve_app.core.messages import Response
from serve_app.scheduling.instance import wait_for_response
from serve_app.scheduling.shared_loop import LoopInstance, SharedLoop
from serve_app.scheduling.shared_threads import SharedInstance, SharedThreads


class Pool:
    def __init__(self):
        self.loop = SharedLoop()

        async def make():
            self.threads = SharedThreads()
            self.shared = [SharedInstance(self.threads) for _ in range(8)]
            self.own = [LoopInstance(self.loop) for _ in range(3)]

        asyncio.run_coroutine_threadsafe(make(), self.loop).result(60)

    def start(self, instance, work, done, is_quick=True):
        def run():
            result = work()
            instance.report(lambda: done(result), may_run_loop=True)

        instance.run(run, is_quick)

    def execute(self, *instances_and_works):
        """Start them in one turn of the loop. Gives the future of each result."""
        outcomes = [Future() for _ in instances_and_works]

        def start_all():
            for (instance, work), outcome in zip(instances_and_works, outcomes, strict=True):
                self.start(instance, work, outcome.set_result)

        self.loop.call_soon_threadsafe(start_all)
        return outcomes


@pytest.fixture
def pool():
    pool = Pool()
    yield pool
    for stop in (pool.threads.close, *(each.stop for each in pool.own)):
        pool.loop.call_soon_threadsafe(stop)


def test_quick_models_share_one_thread(pool):
    def threads_used():
        outcomes = pool.execute(*((each, threading.get_ident) for each in pool.shared))
        return len({outcome.result(60) for outcome in outcomes})

    assert any(threads_used() == 1 for _ in range(20))  # A busy machine can make one seem slow.


def test_a_model_that_was_quick_and_now_blocks_holds_up_no_other(pool):
    release = threading.Event()
    first, blocker, last, later = pool.shared[:4]
    outcomes = pool.execute(
        (first, lambda: 1), (blocker, lambda: release.wait(60)), (last, lambda: 3)
    )
    assert (outcomes[0].result(30), outcomes[2].result(30)) == (1, 3)
    assert pool.execute((later, lambda: 4))[0].result(30) == 4
    release.set()
    assert outcomes[1].result(60)


def test_nothing_is_lost_while_many_instances_take_turns_and_call_one_another(pool):
    chance, (caller, *others) = random.Random(0), pool.own

    def nap():
        time.sleep(chance.choice([0] * 50 + [0.001, 0.03]))
        return 1

    def call(instance):
        def start(respond):
            answer = lambda result: respond(Response(parameters={"n": result}))  # noqa: E731
            pool.loop.call_soon_threadsafe(pool.start, instance, nap, answer, chance.random() < 0.8)

        return wait_for_response(start).parameters["n"]

    for _ in range(300):
        beside = [(each, nap) for each in chance.sample(pool.shared[1:], chance.randint(0, 3))]
        chain = (caller, lambda: sum(map(call, [*others, pool.shared[0]])))
        results = [each.result(60) for each in pool.execute(chain, *beside)]
        assert results == [3] + [1] * len(beside)

"""Replicas that fail or stall, beside others that do not."""

import asyncio
import random

import pytest

from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, failure
from serve_app.links import balancer, sessions
from tests.support.links import ModelReplica, eventually, send


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(balancer, "_REVIEW_PERIOD_S", 0.005)
    monkeypatch.setattr(balancer, "_TRIAL_PERIOD_S", 0.01)
    monkeypatch.setattr(balancer, "_STALLED_S", 0.05)
    monkeypatch.setattr(sessions, "_BLOCKED_S", 0.05)


def fails(request):
    return failure("no", Code.INTERNAL)


async def succeeds(replica_set, id=""):
    answers = asyncio.Queue()
    replica_set.submit(Request({}, id=id), answers.put_nowait)
    return (await asyncio.wait_for(answers.get(), 60)).error is None


async def pairs_until(replica_set, condition):
    """Send two requests at a time, so that both replicas get some. Gives each one's success."""
    outcomes = []
    async with asyncio.timeout(60):
        while not condition():
            outcomes += await asyncio.gather(succeeds(replica_set), succeeds(replica_set))
            await asyncio.sleep(0.001)
    return outcomes


def test_a_failing_replica_gets_only_trials_and_is_reported(network):
    async def scenario(network):
        sick, healthy = ModelReplica(network, answer=fails), ModelReplica(network)
        replica_set = network.replica_set([sick, healthy])
        outcomes = await pairs_until(replica_set, lambda: network.reported)
        assert network.reported[0] == sick.replica.id and outcomes.count(False) <= 12

    network.run(scenario)


def test_a_replica_that_recovers_gets_its_share_again(network):
    async def scenario(network):
        sick, healthy = ModelReplica(network, answer=fails), ModelReplica(network)
        replica_set = network.replica_set([sick, healthy])
        await pairs_until(replica_set, lambda: len(sick.started) >= 6)
        sick.answer = healthy.answer
        await pairs_until(replica_set, lambda: len(sick.started) >= 8)
        before = len(sick.started)
        assert all(await asyncio.gather(*(succeeds(replica_set) for _ in range(20))))
        assert len(sick.started) - before >= 5 and not network.reported

    network.run(scenario)


@pytest.mark.parametrize("pattern", ["all", "most", "bursts", "every other"])
def test_bad_input_counts_against_no_replica(network, pattern):
    chance = random.Random(0)
    is_bad = {
        "all": lambda number: True,
        "most": lambda number: chance.random() < 0.8,
        "bursts": lambda number: number % 60 < 20,
        "every other": lambda number: number % 2,
    }[pattern]

    def answer(request):
        return fails(request) if request.id == "bad" else Response()

    async def scenario(network):
        replica_set = network.replica_set([ModelReplica(network, answer=answer) for _ in range(2)])
        for number in range(300):
            bad = is_bad(number)
            assert await succeeds(replica_set, "bad" if bad else "") != bad
            await asyncio.sleep(0.001)
        assert not network.reported

    network.run(scenario)


def test_the_only_replica_is_never_ejected(network):
    async def scenario(network):
        replica = ModelReplica(network, answer=fails)
        await pairs_until(network.replica_set([replica]), lambda: len(replica.started) > 50)
        assert not network.reported

    network.run(scenario)


def test_a_blocked_replica_gives_back_its_queue_and_gets_no_more_until_it_moves(network):
    async def scenario(network):
        blocked, healthy = ModelReplica(network, blocked=True), ModelReplica(network)
        replica_set = network.replica_set([blocked, healthy])
        answers = [send(replica_set)[1] for _ in range(20)]
        connection = replica_set._balancer.connections[blocked.replica.id]
        while not connection.health.stalled:
            assert await succeeds(replica_set)
        await eventually(lambda: sum(map(len, answers)) == 19)
        assert all(await asyncio.gather(*(succeeds(replica_set) for _ in range(20))))
        assert len(blocked.started) == 1 == blocked.scheduler.unfinished
        blocked.unblock()
        await pairs_until(replica_set, lambda: len(blocked.started) > 1)
        assert [each.error for (each,) in answers] == [None] * 20

    network.run(scenario)


def test_replicas_that_are_all_slow_share_the_requests(network):
    async def scenario(network):
        replicas = [ModelReplica(network, blocked=True) for _ in range(2)]
        replica_set = network.replica_set(replicas)
        send(replica_set)
        await asyncio.sleep(0.2)
        for _ in range(19):
            send(replica_set)
        await asyncio.sleep(0.2)
        await eventually(lambda: [each.scheduler.unfinished for each in replicas] == [10, 10])

    network.run(scenario)


def test_a_new_replica_takes_over_part_of_a_backlog(network):
    async def scenario(network):
        busy, new = (ModelReplica(network, blocked=True) for _ in range(2))
        replica_set = network.replica_set([busy])
        for _ in range(21):
            send(replica_set)
        await eventually(lambda: busy.scheduler.unfinished == 21)
        replica_set.set_replicas([busy.replica, new.replica])
        await eventually(lambda: (busy.scheduler.unfinished, new.scheduler.unfinished) == (11, 10))

    network.run(scenario)

"""What becomes of the requests of a replica that dies."""

import asyncio

import pytest

from serve_app.core.errors import Code
from serve_app.core.messages import SEQUENCE_START, Response, failure
from serve_app.routing.sequence_router import SequenceRouter
from tests.support.links import HeldReplica, ModelReplica, eventually, send


def send_many(replica_set, count):
    return {str(number): send(replica_set, id=str(number))[1] for number in range(count)}


async def failed_among(answers):
    await eventually(lambda: all(answers.values()))
    assert all(len(responses) == 1 for responses in answers.values())
    return {id for id, (response,) in answers.items() if response.error}


@pytest.mark.parametrize("finished", [0, 1, 7])
@pytest.mark.parametrize("idempotent", [False, True])
def test_only_a_request_that_may_have_started_can_fail(network, idempotent, finished):
    async def scenario(network):
        dying, other = (ModelReplica(network, blocked=True) for _ in range(2))
        answers = send_many(network.replica_set([dying, other], idempotent=idempotent), 200)
        for count in range(finished + 1):
            await eventually(lambda count=count: len(dying.started) == count + 1)
            if count < finished:
                await asyncio.sleep(0.03)  # As a slow model, whose notices do not run far ahead.
                dying.finish_one()
        await eventually(lambda: sum(map(len, answers.values())) == finished)
        dying.process.die()
        other.unblock()
        failed = await failed_among(answers)
        if idempotent:
            assert not failed and dying.started[-1] in other.started
        else:
            assert dying.started[-1] in failed and len(failed) <= (1 if network.socket else 2)
            assert not set(dying.started) & set(other.started)
            assert "died" in str(answers[dying.started[-1]][0].error)

    network.run(scenario)


def test_a_notice_is_read_even_if_the_caller_writes_to_the_dead_replica_first(network):
    async def scenario(network):
        dying, other = ModelReplica(network, blocked=True), ModelReplica(network)
        replica_set = network.replica_set([dying])
        answers = send_many(replica_set, 3)
        await eventually(lambda: dying.started)
        start = dying.run

        def start_and_die(execution, is_quick):
            start(execution, is_quick)
            dying.process.die()
            for channel in network.caller.channels[:1]:
                send(replica_set)
                channel.flush()
            replica_set.set_replicas([other.replica])

        dying.run = start_and_die
        dying.finish_one()
        assert "1" in await failed_among(answers) and "1" not in other.started

    network.run(scenario)


def test_a_request_that_kills_its_replica_kills_two_at_most(network):
    async def scenario(network):
        replicas = [ModelReplica(network) for _ in range(4)]
        for replica in replicas:
            replica.answer = lambda request, process=replica.process: (
                request.id == "0" and process.die(),
                Response(),
            )[1]
        answers = send_many(network.replica_set(replicas, idempotent=True), 40)
        assert "0" in await failed_among(answers)
        assert sum(replica.process.dead for replica in replicas) == 2
        assert answers["0"][0].error.code == Code.UNAVAILABLE

    network.run(scenario)


def test_the_queue_of_the_only_replica_waits_for_its_replacement(network):
    async def scenario(network):
        dying, replacement = ModelReplica(network, blocked=True), ModelReplica(network)
        replica_set = network.replica_set([dying])
        answers = send_many(replica_set, 5)
        left, gone = send(replica_set)
        await eventually(lambda: dying.started)
        dying.process.die()
        left.cancel()
        await eventually(lambda: replica_set.waiting == 4)
        assert not replica_set.ready and gone[0].error.code == Code.CANCELLED
        replica_set.set_replicas([replacement.replica])
        assert await failed_among(answers) == {"0"}
        assert replacement.started == ["1", "2", "3", "4"]

    network.run(scenario)


def test_a_request_for_a_replica_that_was_dead_already_goes_to_another(network):
    async def scenario(network):
        dead, alive = ModelReplica(network), ModelReplica(network)
        dead.process.die()
        assert not await failed_among(send_many(network.replica_set([dead, alive]), 4))

    network.run(scenario)


@pytest.mark.parametrize("kind", ["sequence", "stream"])
def test_sequences_and_started_streams_are_never_retried(network, kind):
    async def scenario(network):
        replicas = [HeldReplica(network), HeldReplica(network)]
        config = "sequence_batching {}" if kind == "sequence" else ""
        replica_set = network.replica_set(replicas, config, idempotent=True)
        _, responses = send(replica_set, correlation_id=2, flags=1)
        await eventually(lambda: any(each.held for each in replicas))
        dying, other = sorted(replicas, key=lambda each: not each.held)
        if kind == "stream":
            dying.held[0][1](Response(final=False))
            await eventually(lambda: responses)
        dying.process.die()
        await eventually(lambda: responses and responses[-1].final)
        assert "died" in str(responses[-1].error) and not other.held

    network.run(scenario)


def test_a_caller_that_cannot_be_reached_does_not_hold_up_the_model(network, monkeypatch):
    monkeypatch.setattr("serve_app.links.standby._DELIVERY_TIMEOUT_S", 0.01)
    network.link = "actor calls"

    async def scenario(network):
        replica = ModelReplica(network, blocked=True)
        answers = send_many(network.replica_set([replica]), 5)
        await eventually(lambda: replica.started)
        network.calls_pass.clear()
        replica.unblock()
        await eventually(lambda: not replica.scheduler.unfinished)
        assert replica.started == ["0"]
        network.calls_pass.set()
        assert not await failed_among(answers)
        assert sorted(replica.started) == list(answers)

    network.run(scenario)


def test_a_replica_that_is_about_to_exit_gives_back_all_that_it_has_not_started(network):
    async def scenario(network):
        exiting, other = ModelReplica(network, blocked=True), ModelReplica(network)
        replica_set = network.replica_set([exiting])
        answers = send_many(replica_set, 5)
        await eventually(lambda: exiting.started)
        answers["on its way"] = send(replica_set)[1]
        exiting.callers.announce_draining()
        exiting.sessions.give_back_all()
        await eventually(lambda: replica_set.waiting == 5)
        exiting.process.die()
        replica_set.set_replicas([other.replica])
        assert await failed_among(answers) == {"0"}

    network.run(scenario)


def test_a_sequence_outlives_the_replica_of_a_version_that_it_is_offered_to_first(network):
    class Newer:
        def submit(self, request, respond):
            is_open = request.correlation_id == 2
            respond(Response() if is_open else failure("never started", Code.INVALID_ARG))

    async def scenario(network):
        older = HeldReplica(network)
        replica_set = network.replica_set([older], "sequence_batching {}")
        router = SequenceRouter([replica_set, Newer()], lambda request: 1)
        sent = [send(router, correlation_id=id)[1] for id in (1, 2)]
        await eventually(lambda: len(older.held) == 2)
        older.process.die()
        await eventually(lambda: all(sent))
        sent += [send(router, correlation_id=id)[1] for id in (1, 2)]
        sent.append(send(router, correlation_id=2, flags=SEQUENCE_START)[1])
        errors = [responses[0].error for responses in sent]
        assert [error and error.code for error in errors] == [Code.UNAVAILABLE, None] * 2 + [None]
        assert "died" in str(errors[0]) and "died" in str(errors[2])

    network.run(scenario)

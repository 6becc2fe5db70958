"""The receiving side of a link."""

import asyncio

import numpy as np
import pytest

from serve_app.core.errors import Code
from serve_app.core.messages import Request, Response, failure
from serve_app.core.offload import MANY_VALUES
from serve_app.core.tensors import HUGE_TENSOR_BYTES
from tests.support.links import HeldReplica, eventually, send


async def one_request(network, **fields):
    replica = HeldReplica(network)
    replica_set = network.replica_set([replica])
    request, responses = send(replica_set, **fields)
    await eventually(lambda: replica.held)
    return replica, replica_set, request, responses


@pytest.mark.parametrize("size", [0, 3, 2**19, HUGE_TENSOR_BYTES // 4])
def test_a_request_and_its_answer_cross_whole(network, size):
    async def scenario(network):
        fields = {"id": "r", "priority": 2, "timeout_us": 3, "callers": ("a:1",)}
        replica, _, request, responses = await one_request(network, size=size, **fields)
        assert {name: getattr(replica.held[0][0], name) for name in fields} == fields
        replica.echo_all()
        await eventually(lambda: responses)
        assert np.array_equal(responses[0].outputs["X"], request.inputs["X"])

    network.run(scenario)


def test_a_stream_keeps_its_order_and_is_acknowledged(network):
    async def scenario(network):
        replica, _, request, responses = await one_request(network)
        ((received, respond),) = replica.held
        for size in (HUGE_TENSOR_BYTES, 1):
            respond(Response({"Y": np.zeros(size, np.uint8)}, final=False))
        await eventually(lambda: len(responses) == 2)
        assert [each.outputs["Y"].size for each in responses] == [HUGE_TENSOR_BYTES, 1]
        request.acknowledge()
        await eventually(lambda: received.parameters["acknowledged"] == 1)
        respond(failure("no more", Code.NOT_FOUND))
        await eventually(lambda: responses[-1].final)
        assert (str(responses[2].error), responses[2].error.code) == ("no more", Code.NOT_FOUND)

    network.run(scenario)


@pytest.mark.parametrize("how", ["cancel", "death"])
def test_the_model_learns_that_nobody_waits(network, how):
    async def scenario(network):
        replica, _, request, _ = await one_request(network)
        assert not replica.held[0][0].cancelled
        request.cancel() if how == "cancel" else network.caller.die()
        await eventually(lambda: replica.held[0][0].cancelled)

    network.run(scenario)


def test_a_draining_replica_gets_no_more_and_finishes_what_it_has(network):
    async def scenario(network):
        replica, replica_set, _, responses = await one_request(network)
        drained = asyncio.create_task(replica.callers.drain())
        await eventually(lambda: not replica_set.ready)
        send(replica_set)
        assert replica_set.waiting == 1 and not drained.done()
        replica.echo_all()
        await drained
        assert responses[0].error is None

    network.run(scenario)


def test_a_replica_stays_while_a_tensor_that_it_stored_is_in_use(network):
    async def scenario(network):
        size = HUGE_TENSOR_BYTES // 4
        replica, _, _, responses = await one_request(network, size=size, by_reference=True)
        drained = asyncio.create_task(replica.callers.drain())
        replica.echo_all()
        await eventually(lambda: responses)
        assert not (await asyncio.wait([drained], timeout=0.1))[0]
        responses.clear()
        await drained

    network.run(scenario)


def test_a_drain_gives_up_on_requests_that_nobody_waits_for(network):
    async def scenario(network):
        replica, *_ = await one_request(network)
        network.caller.die()
        await replica.callers.drain()
        assert replica.held

    network.run(scenario)


def test_busy_time_grows_only_while_there_are_requests(network):
    async def scenario(network):
        replica, *_ = await one_request(network)
        await asyncio.sleep(0.02)
        replica.echo_all()
        busy_s = replica.sessions.busy_time.seconds
        await asyncio.sleep(0.02)
        assert replica.sessions.busy_time.seconds == busy_s > 0.01

    network.run(scenario)


def test_an_idle_replica_notices_that_its_caller_has_died(network):
    async def scenario(network):
        replica, _, _, responses = await one_request(network)
        replica.echo_all()
        await eventually(lambda: responses)
        network.caller.die()
        await asyncio.wait_for(replica.callers.drain(), 20)

    network.run(scenario)


@pytest.mark.parametrize("value", [2**70, None, [1], object(), "\ud800"])
def test_a_value_that_cannot_be_sent_fails_only_its_own_request(network, value):
    async def scenario(network):
        replica = HeldReplica(network)
        replica_set = network.replica_set([replica])
        good, bad, spoiled = (send(replica_set, parameters={"p": p})[1] for p in (1, value, 2))
        await eventually(lambda: bad and len(replica.held) == 2)
        replica.held.pop()[1](Response(parameters={"p": value}))
        replica.echo_all()
        await eventually(lambda: good and spoiled)
        assert good[0].error is None
        assert "the request has a value that cannot be sent" in str(bad[0].error)
        assert "the response has a value that cannot be sent" in str(spoiled[0].error)

    network.run(scenario)


def test_many_strings_cross_whole_and_in_order(network):
    async def scenario(network):
        replica, responses = HeldReplica(network), []
        replica_set = network.replica_set([replica])
        strings = np.array([b"%d" % number for number in range(MANY_VALUES + 1)], object)
        replica_set.submit(Request({"X": strings}, id="many"), responses.append)
        send(replica_set, id="next")
        await eventually(lambda: len(replica.held) == 2)
        assert [request.id for request, _ in replica.held] == ["many", "next"]
        replica.echo_all()
        await eventually(lambda: responses)
        assert np.array_equal(responses.pop().outputs["X"], strings)

    network.run(scenario)

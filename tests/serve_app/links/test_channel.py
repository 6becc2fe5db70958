import asyncio

import numpy as np
import pytest

from serve_app.core.errors import Code, RequestError
from serve_app.core.messages import Response
from serve_app.core.tensors import HUGE_TENSOR_BYTES, LARGE_TENSOR_BYTES
from serve_app.links.rpc import RpcChannel, RpcClosedError
from serve_app.links.wire import Cancel, Frame
from tests.support.links import Process, eventually


class Handler:
    needs_pings = True

    def __init__(self):
        self.numbers, self.closed = [], False

    def message_received(self, message, attachments):
        self.numbers.append(message.call)

    def channel_closed(self, unsent):
        self.closed = True


async def opened(network):
    near, far = Handler(), Handler()
    other = Process(network, "here", lambda channel, greeting: far)
    channel = network.caller.dial(other.address, near)
    channel.send(Cancel(0))
    await eventually(lambda: far.numbers)
    far.numbers.clear()
    return channel, near, far, other


def test_messages_that_wait_share_a_frame(network):
    async def scenario(network):
        channel, _, far, _ = await opened(network)
        before = network.calls
        for number in range(1000):
            channel.send(Cancel(number))
        await eventually(lambda: len(far.numbers) == 1000)
        assert far.numbers == list(range(1000))
        assert network.calls - before == (network.link == "actor calls")

    network.run(scenario)


def test_a_lone_exchange_waits_for_no_turn_of_the_loop_and_a_burst_still_shares_a_frame(network):
    async def scenario(network):
        channel, near, far, other = await opened(network)
        other.channels[0].send(Cancel(1))
        await eventually(lambda: near.numbers)
        channel.send(Cancel(2))
        assert bool(channel.unsent.messages) == (network.link == "actor calls")
        channel.send(Cancel(3))
        channel.send(Cancel(4))
        assert channel.unsent.messages[-2:] == [Cancel(3), Cancel(4)]
        await eventually(lambda: far.numbers == [2, 3, 4])

    network.run(scenario)


def test_frames_are_read_in_their_order_however_they_arrive(network):
    async def scenario(network):
        _, _, far, other = await opened(network)
        for number in (3, 2, 1):
            assert not far.numbers
            frame = Frame()
            frame.messages.append(Cancel(number))
            other.channels[0].frame_received(frame.encode(number), [])
        assert far.numbers == [1, 2, 3]

    network.run(scenario)


@pytest.mark.parametrize(
    ("nbytes", "in_pipeline", "by_socket", "by_call"),
    [
        (LARGE_TENSOR_BYTES - 1, True, 0, 0),
        (LARGE_TENSOR_BYTES, True, 0, 1),
        (HUGE_TENSOR_BYTES, True, 1, 1),
        (HUGE_TENSOR_BYTES, False, 0, 1),
    ],
)
def test_which_tensors_take_the_store(network, nbytes, in_pipeline, by_socket, by_call):
    async def scenario(network):
        channel, _, far, _ = await opened(network)
        response = Response({"Y": np.zeros(nbytes, np.uint8)})
        channel.unsent.add_response(1, response, in_pipeline)
        channel.send_soon()
        await asyncio.sleep(0)
        channel.send(Cancel(2))
        await eventually(lambda: far.numbers == [1, 2])
        assert network.stored == (by_call if network.link == "actor calls" else by_socket)

    network.run(scenario)


def test_a_close_comes_after_all_that_was_sent_and_ends_both_ends(network):
    async def scenario(network):
        channel, near, far, _ = await opened(network)
        channel.send(Cancel(1))
        channel.close()
        channel.send(Cancel(2))
        await eventually(lambda: near.closed and far.closed)
        assert far.numbers == [1]

    network.run(scenario)


def test_a_death_is_noticed_with_nothing_to_send(network):
    async def scenario(network):
        channel, near, _, other = await opened(network)
        other.die()
        await eventually(lambda: near.closed)
        assert channel.closed

    network.run(scenario)


class Calculator:
    async def divide(self, a, b):
        if not b:
            raise RequestError("b is 0", Code.UNSUPPORTED)
        return a / b

    async def wait(self):
        await asyncio.Event().wait()


def test_remote_calls_give_results_errors_and_word_of_a_death(network):
    async def scenario(network):
        def accept(channel, greeting):
            served = RpcChannel(Calculator(), lambda: None)
            served.channel = channel
            return served

        other, rpc = Process(network, "here", accept), RpcChannel(None, lambda: None)
        rpc.channel = network.caller.dial(other.address, rpc)
        waiting = rpc.call(Calculator.wait)
        assert await rpc.call(Calculator.divide, 6, b=3) == 2
        with pytest.raises(RequestError, match="b is 0") as raised:
            await rpc.call(Calculator.divide, 6, 0)
        assert raised.value.code == Code.UNSUPPORTED
        other.die()
        with pytest.raises(RpcClosedError):
            await waiting

    network.run(scenario)

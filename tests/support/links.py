"""Both ends of a link on one event loop, with plain calls in place of Ray's actor calls."""

import asyncio
import sys
import uuid
from concurrent.futures import Future

import numpy as np
import uvloop
from google.protobuf import text_format

from serve_app.config.model_config import ModelConfig
from serve_app.config.serve_options import ServeOptions
from serve_app.core.messages import Request, Response
from serve_app.core.tasks import spawn
from serve_app.links.balancer import Balancer
from serve_app.links.channel import Address, Channel, frame_by_call, new_channel_id, open_channels
from serve_app.links.connection import Replica
from serve_app.links.pool_transport import PoolChannels, StreamTransport
from serve_app.links.replica_set import ReplicaSet, RoutingPolicy
from serve_app.links.sessions import BusyTime, Callers, Sessions
from serve_app.links.sockets import Dialer, Listener
from serve_app.links.wire import needs_reference
from serve_app.scheduling.batch_queue import BatchQueue
from serve_app.scheduling.executions import ExecutionCounters
from serve_app.scheduling.scheduler import Scheduler
from serve_app.telemetry.recorder import ModelCounters


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


class _Reference:
    def __init__(self, data):
        self._data = np.frombuffer(bytes(data), np.uint8)

    def future(self):
        future = Future()
        future.set_result(self._data)
        return future


class _Peer:
    def __init__(self, network, process):
        self._network, self._process = network, process

    async def deliver(self, id, frame, attachments):
        await self._network.calls_pass.wait()
        if self._process.dead:
            raise ConnectionResetError
        sent = [_Reference(each) if needs_reference(each) else each for each in attachments]
        self._network.calls += frame is not None
        self._network.stored += sum(isinstance(each, _Reference) for each in sent)
        return frame_by_call(id, frame, sent)


class Process:
    """It has an address, and is the `Transport` of the channels that it opens."""

    def __init__(self, network, node, accept=None):
        self.node, self.dead, self.channels = node, False, []
        self._network, self._accept = network, accept
        self._loop = asyncio.get_running_loop()
        self.address = Address(uuid.uuid4().hex, node, network.socket, network.tcp)
        network.processes[self.address] = self

    def dial(self, address, handler, greeting=None):
        other = self._network.processes[address]
        near = Channel(new_channel_id(), new_channel_id(), self._loop)
        far = Channel(near.peer_id, near.id, other._loop)
        near.peer, far.peer = _Peer(self._network, other), _Peer(self._network, self)
        self.channels.append(near)
        other.channels.append(far)

        async def opening():
            if other.dead:
                raise ConnectionRefusedError
            far.loop.call_soon_threadsafe(lambda: far.start(other._accept(far, greeting)))
            await asyncio.sleep(0)
            connecting = spawn(Dialer(self.node, self._network.tls).connect(near, address))
            await asyncio.wait([connecting], timeout=self._network.socket_wait_s)

        near.start(handler, opening())
        return near

    def die(self):
        """Its channels say nothing more, and the kernel closes its sockets."""
        self.dead = True
        for channel in self.channels:
            channel.closed = True
            open_channels.pop(channel.id, None)
            if channel._socket is not None:
                channel._socket.close()


class HeldReplica:
    """A replica whose model answers when the test says so."""

    def __init__(self, network, node="here"):
        self.held, self.is_ready = [], True
        self.sessions = Sessions(self, None, 1, BusyTime())
        self.callers = Callers(lambda greeting: self.sessions)
        self.process = Process(network, node, self.callers.accept)
        self.replica = Replica(self.process.address.actor, self.process.address, True, sys.maxsize)

    async def probe(self):
        return self.is_ready

    def submit(self, request, respond):
        request.holder = self
        request.parameters["acknowledged"] = 0
        self.held.append((request, respond))

    def cancel(self, request):
        pass

    def acknowledge(self, request):
        request.parameters["acknowledged"] += 1

    def echo_all(self):
        while self.held:
            request, respond = self.held.pop(0)
            respond(Response(dict(request.inputs)))


def config_of(text):
    return text_format.Parse(text, ModelConfig(name="m"))


class ModelReplica:
    """A replica with a real scheduler. `answer` is its model; `blocked` holds its executions."""

    def __init__(
        self, network, config="", blocked=False, answer=lambda request: Response(), node="here"
    ):
        self.started, self.blocked, self.answer = [], blocked, answer
        self._executions = []
        config = config_of(config)
        counters = ExecutionCounters(ModelCounters(), "", False)
        self.scheduler = Scheduler(BatchQueue(config, ServeOptions()), self, [self], counters)
        self.scheduler.before_start.append(lambda batch: self.scheduler.announce(batch))
        window = max(1, config.max_batch_size)
        self.sessions = Sessions(self.scheduler, self.scheduler, window, BusyTime())
        self.callers = Callers(lambda greeting: self.sessions)
        self.process = Process(network, node, self.callers.accept)
        self.replica = Replica(self.process.address.actor, self.process.address, False, window)

    def run(self, execution, is_quick):
        """As the scheduler's one instance."""
        if not self.process.dead:
            self.started += [job.request.id for job in execution.args[1]]
            self._executions.append(execution)
            if not self.blocked:
                self.finish_one()

    def report(self, callback, may_run_loop):
        asyncio.get_running_loop().call_soon(callback)

    def finish_one(self):
        self._executions.pop(0)()

    def unblock(self):
        self.blocked = False
        while self._executions:
            self.finish_one()

    def execute(self, batch, open_stream):
        return [self.answer(job.request) for job in batch]


class Network:
    """`link` is "local", "tcp" or "actor calls". With `tls`, TCP is encrypted."""

    def __init__(self, link, tls=None):
        self.link, self.tls, self.processes = link, tls, {}
        self.socket = self.tcp = self.socket_wait_s = None
        self.calls = self.stored = self.changes = 0
        self.reported = []
        self.calls_pass = asyncio.Event()
        self.calls_pass.set()

    def run(self, scenario):
        faults = []

        async def main():
            loop = asyncio.get_running_loop()
            loop.set_exception_handler(lambda _, fault: faults.append(fault))
            self.caller = Process(self, "here")
            self.channels = PoolChannels(self.caller)
            listener = Listener()
            if self.link == "local":
                self.socket = await listener.open_local()
            elif self.link == "tcp":
                self.tcp = await listener.open_tcp("127.0.0.1", self.tls)
            await scenario(self)
            for process in self.processes.values():
                process.die()
            listener.close()
            await asyncio.sleep(0)

        uvloop.run(main())
        assert not faults

    def replica_set(self, replicas, config="", wake=None, idempotent=False, **options):
        def on_change():
            self.changes += 1

        policy = RoutingPolicy.of(config_of(config), ServeOptions(**options), idempotent)
        wake = wake or asyncio.Event().wait
        balancer = Balancer(not policy.stateful, self.reported.append)
        replica_set = ReplicaSet(
            policy, StreamTransport(self.channels, b""), 1, True, wake, balancer, on_change
        )
        replica_set.set_replicas([each and each.replica for each in replicas])
        return replica_set


def send(servable, size=1, **fields):
    """Gives the request, and the list that its responses will be added to."""
    request, responses = Request({"X": np.arange(size, dtype=np.int32)}, **fields), []
    servable.submit(request, responses.append)
    return request, responses

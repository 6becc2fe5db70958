"""Both ends of a link on one event loop, with plain calls in place of Ray's actor calls."""

import asyncio
import uuid
from concurrent.futures import Future

import numpy as np

from deployments.links.channel import Address, Channel, attach_socket, frame_by_call, open_channels
from deployments.links.frame_socket import FrameSocket
from deployments.links.replica_set import Replica, ReplicaSet, ReplicaSetInfo
from deployments.links.sessions import Sessions
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Buffer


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
    """In one process the two ends of a channel need different ids, so it has the other's."""

    def __init__(self, network, process, id):
        self._network, self._process, self._id = network, process, id

    async def deliver(self, id, frame, attachments):
        await self._network.calls_pass.wait()
        if self._process.dead:
            raise ConnectionResetError
        stored = [_Reference(each) if isinstance(each, Buffer) else each for each in attachments]
        self._network.calls += frame is not None
        self._network.stored += len(stored)
        return frame_by_call(self._id, frame, stored)


class Process:
    """It has an address, and is the `Transport` of the channels that it opens."""

    def __init__(self, network, node, accept=None):
        self.node, self.dead, self.channels = node, False, []
        self._network, self._accept = network, accept
        self.address = Address(uuid.uuid4().hex, node, network.socket)
        network.processes[self.address] = self

    def dial(self, address, handler):
        loop, other = asyncio.get_running_loop(), self._network.processes[address]
        near, far = Channel(uuid.uuid4().hex, loop), Channel(uuid.uuid4().hex, loop)
        near.peer, far.peer = (
            _Peer(self._network, other, far.id),
            _Peer(self._network, self, near.id),
        )
        self._network.far_ids[near.id] = far.id
        self.channels.append(near)
        other.channels.append(far)

        async def opening():
            if other.dead:
                raise ConnectionRefusedError
            far.start(other._accept(far, None))
            if address.socket and address.node == self.node:
                await near.connect_socket(address.socket)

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
        self.sessions = Sessions(self)
        self.process = Process(network, node, self.sessions.accept)
        self.replica = Replica(self.process.address.actor, self.process.address, True)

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


class Network:
    """With a `socket`, processes on one node have the local link."""

    def __init__(self, socket):
        self.socket, self.processes, self.far_ids = socket, {}, {}
        self.calls = self.stored = self.changes = 0
        self.calls_pass = asyncio.Event()
        self.calls_pass.set()
        self.caller = Process(self, "here")

    def run(self, scenario):
        faults = []

        def identify(id, socket):
            return attach_socket(self.far_ids[id], socket)

        async def main():
            loop = asyncio.get_running_loop()
            loop.set_exception_handler(lambda _, fault: faults.append(fault))
            if self.socket:
                await loop.create_unix_server(lambda: FrameSocket(identify=identify), self.socket)
            await scenario(self)
            for process in self.processes.values():
                process.die()

        asyncio.run(main())
        assert not faults

    def replica_set(self, replicas, stateful=False, limits=None, wake=None):
        def on_change():
            self.changes += 1

        info = ReplicaSetInfo("m", stateful, limits, [])
        replica_set = ReplicaSet(info, self.caller, True, wake, on_change)
        replica_set.set_replicas([each and each.replica for each in replicas])
        return replica_set


def send(servable, size=1, **fields):
    """Gives the request, and the list that its responses will be added to."""
    request, responses = Request({"X": np.arange(size, dtype=np.int32)}, **fields), []
    servable.submit(request, responses.append)
    return request, responses

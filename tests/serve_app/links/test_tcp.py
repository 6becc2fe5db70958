"""What only a link over TCP must cope with: strangers, TLS, firewalls and partitions."""

import asyncio
import contextlib
import ctypes
import socket
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import trustme

from serve_app.core.messages import Request
from serve_app.links import sockets
from serve_app.links.channel import Channel, new_channel_id
from serve_app.links.sockets import LinkTls
from tests.support.links import HeldReplica, ModelReplica, Network, eventually, send


@pytest.fixture
def network():
    return Network("tcp")


def tls_in(folder, host="127.0.0.1"):
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(folder / "own")
    return LinkTls.load(folder / "own", folder / "own", folder / "ca")


async def echoes(replica_set, replica, size=1):
    request, responses = send(replica_set, size)
    await eventually(lambda: replica.held)
    replica.echo_all()
    await eventually(lambda: responses)
    return (responses[0].outputs["X"] == request.inputs["X"]).all()


async def answer_to(network, data, **options):
    """All that a stranger gets before it is cut off."""
    reader, writer = await asyncio.open_connection(*network.tcp, **options)
    writer.write(data)
    try:
        return await asyncio.wait_for(reader.read(), 30)
    except OSError:
        return b""
    finally:
        writer.close()


def test_a_stranger_gets_nothing_read_allocated_or_said(network, monkeypatch):
    monkeypatch.setattr(sockets, "_HANDSHAKE_S", 0.2)

    async def scenario(network):
        replica_set = network.replica_set([replica := HeldReplica(network)])
        assert await echoes(replica_set, replica)
        used = replica.process.channels[0].id.encode()
        tracemalloc.start()
        for data in (b"", b"short", struct.pack("<Q", 2**32) * 99, b"\xff" * 32, used + b"more"):
            assert await answer_to(network, data) == b""
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert most < 2**20
        assert await echoes(replica_set, replica) and network.calls == 0

    network.run(scenario)


def test_silent_strangers_do_not_keep_a_caller_out(network, monkeypatch):
    monkeypatch.setattr(sockets, "_MOST_STRANGERS", 3)

    async def scenario(network):
        silent = [asyncio.create_task(answer_to(network, b"")) for _ in range(10)]
        await eventually(lambda: sum(each.done() for each in silent) == 7)
        assert await echoes(network.replica_set([replica := HeldReplica(network)]), replica)
        assert network.calls == 0

    network.run(scenario)


def test_a_listener_that_does_not_prove_itself_is_not_used(network):
    async def pose(reader, writer):
        await reader.readexactly(32)
        writer.write(b"x" * 32 + struct.pack("<Q", 2**40))
        with contextlib.suppress(OSError):
            heard.append(await reader.read())
        heard.append(b"")

    async def scenario(network):
        async with await asyncio.start_server(pose, "127.0.0.1", 0) as impostor:
            network.tcp, network.socket_wait_s = impostor.sockets[0].getsockname(), 0.05
            assert await echoes(network.replica_set([replica := HeldReplica(network)]), replica)
            await eventually(lambda: heard)
            assert network.calls and not any(heard)

    heard = []
    network.run(scenario)


@pytest.mark.parametrize("size", [1, 3_000_000])
def test_with_tls_only_a_peer_with_a_certificate_gets_in(network, tmp_path, size):
    network.tls, foreign = tls_in(tmp_path), tls_in(tmp_path / "foreign")
    foreign.client.load_verify_locations(tmp_path / "ca")

    async def scenario(network):
        replica_set = network.replica_set([replica := HeldReplica(network)])
        for _ in range(3):
            assert await echoes(replica_set, replica, size)
        assert network.calls == 0
        waiting = Channel(new_channel_id(), new_channel_id(), asyncio.get_running_loop())
        for options in ({}, {"ssl": foreign.client}):
            assert waiting.peer_id.encode() not in await answer_to(
                network, waiting.id.encode(), **options
            )
        assert not waiting.has_socket

    network.run(scenario)


@pytest.mark.parametrize("obstacle", ["closed port", "certificate for another host"])
def test_without_a_socket_calls_serve_and_a_warning_says_why(
    network, obstacle, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(sockets, "_FIRST_PAUSE_S", 0.001)
    if obstacle != "closed port":
        network.tls = tls_in(tmp_path, "elsewhere.example")

    async def scenario(network):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            network.tcp = closed.getsockname() if obstacle == "closed port" else network.tcp
            network.socket_wait_s = 0.01
            assert await echoes(network.replica_set([replica := HeldReplica(network)]), replica)
            await eventually(lambda: "tcp_link" in caplog.text)
        assert network.calls and "127.0.0.1" in caplog.text

    network.run(scenario)


def cut(channel):
    """The other end's writes still succeed, and nothing closes."""
    channel._socket._transport.pause_reading()


def test_no_request_runs_twice_when_its_notice_is_written_and_never_arrives(network):
    async def scenario(network):
        far, other = ModelReplica(network, blocked=True), ModelReplica(network)
        replica_set = network.replica_set([far])
        answers = [send(replica_set, id=str(number))[1] for number in range(20)]
        await eventually(lambda: far.scheduler.unfinished == 20)
        network.calls_pass.clear()
        cut(network.caller.channels[0])
        far.unblock()
        await eventually(lambda: not far.scheduler.unfinished)
        far.process.dead = True  # As Ray says at last.
        network.calls_pass.set()
        replica_set.set_replicas([other.replica])
        await eventually(lambda: all(answers))
        assert far.started == ["0"] and sorted(map(int, other.started)) == list(range(1, 20))
        assert [bool(each[0].error) for each in answers] == [True] + [False] * 19

    network.run(scenario)


def test_a_slow_answer_keeps_its_link_and_a_link_that_carries_nothing_is_replaced(
    network, monkeypatch
):
    monkeypatch.setattr("serve_app.links.replica_set._REDIAL_S", 0.01)

    async def scenario(network):
        replica_set = network.replica_set([replica := HeldReplica(network)])
        _, responses = send(replica_set)
        await asyncio.sleep(1)  # A hundred periods of pings.
        assert not responses
        cut(network.caller.channels[0])
        await eventually(lambda: responses)
        assert responses[0].error is not None
        replica.held.clear()
        assert await echoes(replica_set, replica)

    network.run(scenario)


def drop_all_packets(channel):
    """With a filter on its socket, whose one instruction accepts no bytes."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    raw, attach_filter = channel._socket._transport.get_extra_info("socket"), 26
    raw.setsockopt(
        socket.SOL_SOCKET, attach_filter, struct.pack("HP", 1, ctypes.addressof(program))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP_INFO")
@pytest.mark.parametrize("strings", [0, 50_000], ids=["on the socket", "in a call"])
def test_a_partition_ends_a_link_and_a_process_that_reads_nothing_does_not(
    network, monkeypatch, strings
):
    monkeypatch.setattr("serve_app.links.channel._MOST_UNANSWERED_TRIES", 2)

    async def scenario(network):
        busy, far = HeldReplica(network), HeldReplica(network)
        sets = [network.replica_set([each]) for each in (busy, far)]
        waiting, lost = (send(each)[1] for each in sets)
        await eventually(lambda: busy.held and far.held)
        network.calls_pass.clear()
        cut(busy.process.channels[0])
        send(sets[0], 10_000_000)
        drop_all_packets(far.process.channels[0])
        sets[1].submit(Request({"X": np.full(strings, b"", object)}), lambda response: None)
        await eventually(lambda: lost)
        await asyncio.sleep(1)
        assert lost[0].error is not None and not waiting

    network.run(scenario)

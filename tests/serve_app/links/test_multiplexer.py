"""Many models behind one channel, and the choice among a pool's replicas."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from serve_app.config.serve_options import ServeOptions
from serve_app.core.errors import Code
from serve_app.links import affinity
from serve_app.links.affinity import AffinityBalancer
from serve_app.links.balancer import Balancer
from serve_app.links.connection import Replica
from serve_app.links.pool_transport import StreamTransport
from serve_app.links.replica_health import ReplicaHealth
from serve_app.links.replica_set import ReplicaSet, RoutingPolicy
from serve_app.links.sessions import Callers
from tests.support.links import ModelReplica, Process, config_of, eventually, send


class PoolReplica:
    def __init__(self, network, blocked=False):
        self.models = {name: ModelReplica(network, blocked=blocked) for name in (b"a", b"b")}
        self.callers = Callers(lambda name: self.models[name].sessions)
        self.process = Process(network, "here", self.callers.accept)
        self.replica = Replica(self.process.address.actor, self.process.address, False, 1)


def replica_sets(network, replicas, balancer=lambda: Balancer(False, print)):
    made, policy = [], RoutingPolicy.of(config_of(""), ServeOptions(), idempotent=False)
    for name in (b"a", b"b"):
        streams, wake = StreamTransport(network.channels, name), asyncio.Event().wait
        made.append(ReplicaSet(policy, streams, 1, False, wake, balancer(), tuple))
        made[-1].set_replicas([each.replica._replace(rank=n) for n, each in enumerate(replicas)])
    return made


def test_models_share_a_channel_which_outlasts_each_of_them(network):
    @network.run
    async def _(network):
        pool = PoolReplica(network)
        a, b = replica_sets(network, [pool])
        sent = [send(model, id=str(n))[1] for n, model in enumerate([a, b, b, a] * 10)]
        await a.drained()
        sent.append(send(b, id="last")[1])
        await eventually(lambda: all(sent))
        assert not any(responses[0].error for responses in sent)
        assert pool.models[b"a"].started == [str(n) for n in range(40) if n % 4 in (0, 3)]
        assert pool.models[b"b"].started[-1] == "last" and len(pool.process.channels) == 1
        assert not pool.models[b"a"].sessions.open


def test_after_a_death_only_what_may_have_started_fails(network):
    @network.run
    async def _(network):
        dying, successor = PoolReplica(network, blocked=True), PoolReplica(network)
        a, b = replica_sets(network, [dying])
        sent = [send(model, id=str(n))[1] for n, model in enumerate([a, b, a, b])]
        await eventually(lambda: [each.started for each in dying.models.values()] == [["0"], ["1"]])
        dying.process.die()
        await eventually(lambda: sent[0] and sent[1])
        for model in (a, b):
            model.set_replicas([successor.replica])
        await eventually(lambda: all(sent))
        errors = [responses[0].error and responses[0].error.code for responses in sent]
        assert errors == [Code.UNAVAILABLE, Code.UNAVAILABLE, None, None]


def test_a_draining_replica_answers_and_then_loses_its_caller(network):
    @network.run
    async def _(network):
        pool = PoolReplica(network, blocked=True)
        a, b = replica_sets(network, [pool])
        sent = [send(model)[1] for model in (a, b)]
        await eventually(lambda: all(model.started for model in pool.models.values()))
        pool.callers.announce_draining()
        await eventually(lambda: not a.ready and not b.ready)
        assert not pool.process.channels[0].closed
        for model in pool.models.values():
            model.unblock()
        await eventually(lambda: pool.process.channels[0].closed)
        assert [responses[0].error for responses in sent] == [None, None]


class Connection:
    def __init__(self, rank):
        self.id, self.rank, self.calls, self.health = str(rank), rank, [], ReplicaHealth()


def balancer_for(model, ranks):
    balancer = AffinityBalancer(model, False, print)
    for rank in ranks:
        balancer.add(Connection(rank))
    return balancer


def test_callers_agree_on_a_home_and_only_a_lost_replicas_models_move():
    def homes(ranks):
        return [balancer_for(f"m{n}", ranks).choose().rank for n in range(900)]

    three = homes([0, 1, 2])
    assert three == homes([2, 0, 1])
    assert all(250 < count < 350 for count in Counter(three).values())
    assert all(old in (new, 2) for old, new in zip(three, homes([0, 1]), strict=True))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(affinity, "monotonic", lambda: clock.now)
    return clock


def run_clients(balancer, clock, clients, seconds, answers=True):
    """Gives the replicas that got requests in the last second."""
    out, used = [], []
    for _ in range(seconds * 100):
        clock.now += 0.01
        while answers and len(out) >= clients:
            out[0].calls.pop()
            out.pop(0).health.answers += 1
        out.append(balancer.choose())
        out[-1].calls.append(None)
        used.append(out[-1].rank)
    for connection in out:
        connection.calls.pop()
    return set(used[-100:])


def test_a_hot_model_spreads_and_draws_back_and_a_cold_one_waits_in_one_place(clock):
    balancer = balancer_for("m", range(4))
    home = run_clients(balancer, clock, clients=50, seconds=5, answers=False)
    assert len(home) == 1
    assert run_clients(balancer, clock, clients=1, seconds=3) == home
    assert len(run_clients(balancer, clock, clients=16, seconds=5)) == 4
    assert run_clients(balancer, clock, clients=1, seconds=5) == home


def on_demand():
    return AffinityBalancer("the same for both", True, print)


def test_a_stuck_execution_sends_an_on_demand_models_queue_to_the_other_replica(network):
    @network.run
    async def _(network):
        pools = [PoolReplica(network, blocked=True) for _ in range(2)]
        a, _ = replica_sets(network, pools, on_demand)
        sent = [send(a, id=str(n))[1] for n in range(4)]
        await eventually(lambda: any(each.models[b"a"].started for each in pools))
        healthy, stuck = sorted((each.models[b"a"] for each in pools), key=lambda x: x.started)
        healthy.unblock()
        await eventually(lambda: all(sent[1:]))
        sent.append(send(a, id="new")[1])
        await eventually(lambda: sent[-1])
        assert (stuck.started, healthy.started) == (["0"], ["1", "2", "3", "new"])


def test_a_silent_replica_is_avoided_by_all_its_models_until_it_is_back(network):
    @network.run
    async def _(network):
        pools = [PoolReplica(network) for _ in range(2)]
        a, b = replica_sets(network, pools, on_demand)
        first = send(a, id="first")[1]
        await eventually(lambda: first)
        other, home = sorted(pools, key=lambda each: each.models[b"a"].started)
        (channel,), unread = home.process.channels, []
        channel.frame_received = lambda frame, more: unread.append((bytes(frame), more))
        held = send(a, id="held")[1]
        await eventually(lambda: any(x.health.is_silent for x in a._balancer.connections.values()))
        answers = send(b, id="b")[1]
        await eventually(lambda: answers)
        assert other.models[b"b"].started == ["b"]
        del channel.frame_received
        for frame in unread:
            channel.frame_received(*frame)
        await eventually(lambda: held)
        answers = send(b, id="back")[1]
        await eventually(lambda: answers)
        assert home.models[b"b"].started == ["back"]

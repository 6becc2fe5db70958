"""A simulated cluster: `python -m benchmarks.large_cluster [INGRESSES MODELS REPLICAS_EACH]`.

The manager's parts run on a thread of their own, whose CPU time is measured. All ingresses and
replicas share a second thread. They reach the manager over real TCP sockets, and one another by the
tests' stand-in for Ray's actor calls. Ray and Serve are not simulated, and no model runs.
"""

import asyncio
import dataclasses
import gc
import resource
import sys
import threading
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from types import SimpleNamespace

import uvloop

from deployments.discovery.control_protocol import Activity, ManagerApi, Member, RoutingUpdate
from deployments.discovery.replica_sets import ReplicaSets
from deployments.manager.health_checker import HealthChecker
from deployments.manager.members import MemberRegistry
from deployments.manager.monitor import Monitor
from deployments.manager.pool import Pool
from deployments.manager.pool_deployments import PoolDeployments
from deployments.manager.publisher import Publisher
from deployments.manager.service import ManagerService
from deployments.manager.state import LoadedVersion, ManagerState
from serve_app.backends.base import Device
from serve_app.config.model_config import ModelConfig
from serve_app.config.serve_options import ServeOptions
from serve_app.config.settings import Settings
from serve_app.control.catalog import LoadedModel, VersionEntry
from serve_app.control.placement import DeploymentSpec, ReplicaSpec
from serve_app.control.pools.registration import Registration
from serve_app.core.model_id import ModelId
from serve_app.core.tasks import on_loop, spawn
from serve_app.links.replica_set import RoutingPolicy
from serve_app.links.rpc import RpcChannel
from serve_app.links.sockets import Listener
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.route_table import RouteTable
from serve_app.telemetry.counts import ModelKey
from serve_app.telemetry.recorder import Recorder
from tests.support.links import HeldReplica, Network, Process, eventually, send

_SETTINGS = Settings(model_repository=".")
_CPU = Device("CPU", ())
_NEVER_REPLACED = ServeOptions(health_check_timeout_s=10**6)
"""A simulated replica has no process that the manager could look at, or end."""
_NODES = 250
_IN_FLIGHT = 64
"""Requests that each ingress has out, over a few models."""
_JOINS_A_SECOND = 200
_REPORT_PERIOD_S, _SCRAPE_PERIOD_S = 0.5, 15


class Manager:
    """The parts of the manager that hear from every process."""

    def __init__(self, network: Network, models: int, replicas_each: int) -> None:
        self.state, self.registry = ManagerState(), MemberRegistry()
        store = SimpleNamespace(set_metrics=lambda pickled: None)
        self.monitor = Monitor(_SETTINGS, store, self.registry, None)
        self.publisher = Publisher(SimpleNamespace(state=self.state), self.registry, lambda: None)
        self.publisher.saves = False
        self.host = SimpleNamespace(replica_joined=lambda pool, replica: None)
        self.controller = asyncio.get_running_loop().create_future()
        self.controller.set_result(SimpleNamespace(not_ready=list))
        self.deployments = PoolDeployments(
            _SETTINGS, "", self.registry, self.state.pools, print, SimpleNamespace()
        )
        spec = DeploymentSpec((ReplicaSpec(_CPU),) * replicas_each, 0, replicas_each, "")
        for number in range(models):
            name = f"m{number}"
            self.state.pools[name] = Pool(name, {name: spec}, _NEVER_REPLACED, has_served=True)
        self.process = Process(network, "head", self._accept)
        spawn(HealthChecker(self.registry, self.state).run())

    @classmethod
    async def start(cls, network: Network, models: int, replicas_each: int) -> "Manager":
        network.tcp = await Listener().open_tcp("127.0.0.1", None)
        manager = cls(network, models, replicas_each)
        await manager.publisher.publish()
        for name in manager.state.pools:
            spawn(manager.load(name, name))
        return manager

    def _accept(self, channel, member: Member) -> RpcChannel:
        return ManagerService(self, channel, member).connection.rpc

    async def load(self, name: str, load_id: str) -> None:
        await self.deployments.wake(name)
        id, config = ModelId(name), ModelConfig(name=name)
        registration = Registration(load_id, id, 1, _CPU, False, "python", b"")
        policy = RoutingPolicy.of(config, ServeOptions(), False)
        self.state.add_version(LoadedVersion(name, registration, policy))
        versions = {1: VersionEntry(load_id, config)}
        self.state.catalog.set_loaded(id, LoadedModel("", False, {1: ""}, {}, versions, None))
        await self.publisher.publish()


class _Member:
    """What ingresses and replicas have in common: they join the manager, and report to it."""

    def join(self, process: Process, manager: Manager, member: Member, keys: list[ModelKey]):
        self.process, self.member, self.keys = process, member, keys
        self.recorder = getattr(self, "recorder", None) or Recorder()
        self.rpc = RpcChannel(self, lambda: None)
        self.rpc.channel = process.dial(manager.process.address, self.rpc, member)

    def _report(self) -> asyncio.Future[float]:
        """As if each of its models had been busy."""
        for key in self.keys:
            self.recorder.model_counters[key].executed(1, (1e-3, 1e-3, 1e-3))
        return self.rpc.call(ManagerApi.report, self.recorder.report())

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(max(_REPORT_PERIOD_S, await self._report() or 0))

    async def apply_settings(self, live) -> None:
        pass

    async def machine(self) -> None:
        pass

    async def flush(self) -> list[ModelKey]:
        self._report()
        return self.keys


class Replica(_Member):
    def __init__(self, network: Network, manager: Manager, model: str, number: int) -> None:
        node = f"node {number % _NODES}"
        self.held = HeldReplica(network, node)
        member = Member(self.held.replica.id, model, number, node, node, 0)
        self.join(self.held.process, manager, member, [ModelKey(ModelId(model), 1)])
        serving = dataclasses.replace(member, has_loaded=True, replica=self.held.replica)
        self.has_joined = self.rpc.call(ManagerApi.update, serving)

    async def activity(self) -> dict[str, Activity]:
        return {self.member.app: Activity()}


class Ingress(_Member):
    def __init__(self, network: Network, manager: Manager, number: int, models: int) -> None:
        node, self.recorder = f"ingress {number}", Recorder()
        process = Process(network, node)
        self.plane = DataPlane(_SETTINGS, None, None, self.recorder)
        self.sets = ReplicaSets(process, self, True, self.plane.changed.notify)
        self._table = RouteTable(self.plane, self.sets.by_load_id.__getitem__)
        member = Member(node, "server", number, node, node, 0, subscribed=True, accepts=True)
        used = {f"m{(number * 7 + offset) % models}" for offset in range(20)}
        self.join(process, manager, member, [ModelKey(ModelId(name), 1) for name in used])

    async def apply_routes(self, update: RoutingUpdate) -> None:
        self.sets.apply(update, self._table.settled)
        self._table.apply(update.routes)

    async def wake(self, load_id: str) -> None:
        await asyncio.Event().wait()

    def send_requests(self) -> None:
        for number in range(_IN_FLIGHT):
            send(self.plane.find(self.keys[number % len(self.keys)].id.name).servable)


async def simulate(ingresses: int, models: int, replicas_each: int) -> None:
    network, loop = Network("tcp"), uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    manager = await on_loop(loop, Manager.start(network, models, replicas_each))
    network.tcp = None

    async def thread_s() -> float:
        return time.thread_time()

    async def measure(title: str, work: Callable[[], Awaitable[object]]) -> None:
        before, own, began = await on_loop(loop, thread_s()), time.thread_time(), time.monotonic()
        await work()
        took_s, own = time.monotonic() - began, time.thread_time() - own
        cpu_s = await on_loop(loop, thread_s()) - before
        cpu = f"CPU: manager {cpu_s:.3f} s, all others {own:.3f} s"
        print(f"  {title}: {took_s:.3f} s; {cpu}", flush=True)

    callers = [Ingress(network, manager, number, models) for number in range(ingresses)]
    replicas: list[Replica] = []

    async def start() -> None:
        began = time.monotonic()
        for number in range(models * replicas_each):
            replicas.append(Replica(network, manager, f"m{number % models}", number))
            if (early_s := began + number / _JOINS_A_SECOND - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
        await asyncio.gather(*(each.has_joined for each in replicas))
        await eventually(lambda: all(len(each.sets.infos) == models for each in callers))

    async def scrape_while_reporting() -> None:
        reporting, scrapes = [spawn(each.keep_reporting()) for each in (*callers, *replicas)], []
        for caller in callers:
            scrapes.append(caller.rpc.call(ManagerApi.snapshot, True))
            await asyncio.sleep(_SCRAPE_PERIOD_S / len(callers))
        await asyncio.gather(*scrapes)
        for task in reporting:
            task.cancel()

    async def lose_a_replica() -> None:
        lost = replicas.pop(0)
        lost.process.die()
        pools = [each.sets.pools for each in callers]
        await eventually(lambda: not any(lost.held.replica in x.get("m0", ()) for x in pools))

    print(f"{ingresses} ingresses, and {models} models of {replicas_each} replicas each")
    await measure("all replicas join", start)
    await measure("one period of scrapes, with every process busy", scrape_while_reporting)
    await measure("a reload reaches every ingress", lambda: on_loop(loop, manager.load("m1", "")))
    await measure("a death reaches every ingress", lose_a_replica)

    tracemalloc.start()
    callers.append(last := Ingress(network, manager, ingresses, models))
    await eventually(lambda: last.plane.has("m0"))
    last.send_requests()
    await asyncio.sleep(1)
    held = tracemalloc.take_snapshot().statistics("filename")
    tracemalloc.stop()
    for each in callers[:-1]:
        each.send_requests()
    most_in = max(len(each.process.channels) for each in callers)
    most_out = max(len(each.process.channels) for each in replicas)
    print(f"  channels: manager {len(manager.registry.connections)}, ", end="")
    print(f"an ingress at most {most_in}, a replica at most {most_out}")
    print(f"  an ingress's routes and channels: {sum(x.size for x in held) / 2**20:.0f} MB at most")
    loop.call_soon_threadsafe(loop.stop)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # A collection would walk the objects of thousands of processes.
    sizes = [int(each) for each in sys.argv[1:]] or [50, 20, 100]
    uvloop.run(simulate(*sizes))

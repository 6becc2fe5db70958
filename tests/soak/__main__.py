"""`python -m tests.soak [MINUTES]`. The exit status is 1 if a request was lost, wrong or hung."""

import collections
import contextlib
import itertools
import json
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from deployments.ray_compat import FOR_A_LOCAL_CLUSTER, FOR_THE_DRIVER

os.environ.update(FOR_A_LOCAL_CLUSTER | FOR_THE_DRIVER)

import psutil
import ray
from ray.cluster_utils import Cluster
from tritonclient.utils import InferenceServerException

from tests.soak.clients import (
    IDEMPOTENT,
    KEYS,
    PATIENCE_S,
    PLACES,
    POOL,
    VICTIMS,
    Caller,
    WrongAnswerError,
    split_options,
    write_models,
)
from tests.support import cluster
from tests.support.client import until
from tests.support.promises import bearer
from tests.support.repository import Repository

CALLERS = 8
BETWEEN_FAULTS_S = 8
_AFTERMATH_S = 3
"""For the last callers to find their connections broken."""


class Soak:
    def __init__(self, server, repo):
        self.server, self._repo = server, repo
        self.outcomes = collections.Counter()
        self.examples = collections.Counter()
        self.healing_s = collections.defaultdict(list)
        self._hurt = ""  # The process that is dead now, if any.
        self._spared = min(cluster.pids(server.app, "ingress"))

    def call_until(self, stop, seed, number):
        caller = Caller(self.server.client, seed, number)
        while not stop.is_set():
            call, hurt, began = caller.choose(), self._hurt, time.monotonic()
            try:
                call(caller)
                self.outcomes["right"] += 1
            except Exception as error:
                took = time.monotonic() - began
                outcome = _judge(error, hurt or self._hurt, took)
                self.outcomes[outcome] += 1
                if outcome in ("lost", "wrong", "hung"):
                    self.examples[f"{outcome}: {call.__name__}: {str(error)[:200]}"] += 1
                if not isinstance(error, InferenceServerException):
                    caller.reconnect()
                time.sleep(0.01)

    def kill(self, name):
        app = self.server.app
        victim = max(until(lambda: set(cluster.pids(app, name)) - {self._spared}))
        before = {victim, self._spared}
        self._hurt, began = name, time.monotonic()
        os.kill(victim, signal.SIGKILL)
        until(lambda: set(cluster.pids(app, name)) - before and self.server.client.is_ready())
        self.healing_s["a model" if name in VICTIMS else name].append(time.monotonic() - began)
        time.sleep(_AFTERMATH_S)
        self._hurt = ""

    def kill_controller(self):
        """Its successor lists the replicas as running once it has found them again."""
        cluster.kill_controller()
        names = ("double", "ingress", "manager", *VICTIMS)
        until(lambda: all(cluster.pids(self.server.app, name) for name in names))

    def reload(self, number):
        for model in ("reloaded", "pooled", "in_ingress"):
            config = self.server.client.call(f"/v2/models/{model}/config", None, bearer("root"))[1]
            config["parameters"] = {"number": {"string_value": str(number)}}
            self.server.client.load(model, config=json.dumps(config), headers=bearer("root"))
        self._repo.add("split", None, {"serve.yaml": split_options(number * 37 % 101)})
        self.server.client.load("split", headers=bearer("root"))

    def run(self, seconds):
        stop, deadline = threading.Event(), time.monotonic() + seconds
        threads = [
            threading.Thread(target=self.call_until, args=(stop, hash((seconds, n)) % 2**32, n))
            for n in range(CALLERS)
        ]
        for thread in threads:
            thread.start()
        faults = itertools.cycle(
            [*VICTIMS[:2], "reload", "manager", *VICTIMS[2:], "reload", "ingress", "controller"]
        )
        try:
            for number, fault in enumerate(faults):
                time.sleep(BETWEEN_FAULTS_S)
                if time.monotonic() > deadline:
                    break
                if fault == "reload":
                    self.reload(number)
                elif fault == "controller":
                    self.kill_controller()
                else:
                    self.kill(fault)
                self.outcomes["reloads" if fault == "reload" else "kills"] += 1
                print(f"{deadline - time.monotonic():5.0f} s left, {fault}: {dict(self.outcomes)}")
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def holdings(self):
        """Once the ingresses have collected their garbage."""
        time.sleep(10)
        pids = {"ingress": [self._spared], "replica": cluster.pids(self.server.app, "double")}
        groups = {f"the spared {name}": [psutil.Process(pid)] for name, (pid,) in pids.items()}
        monitors = [
            each for each in psutil.Process().children() if "log_monitor" in str(each.cmdline())
        ]
        groups["Ray's log monitors"] = monitors
        groups["all of Ray"] = psutil.Process().children(recursive=True)
        held = {"object store, MB": cluster.store().object_store_bytes_used / 2**20}
        for name, processes in groups.items():
            memory = files = 0
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    resident = process.memory_info()
                    memory += resident.rss - resident.shared  # The latter has the store's pages.
                    files += process.num_fds()
            held |= {f"{name}, MB": memory / 2**20, f"{name}, file descriptors": files}
        return held


def _judge(error, hurt, took_s):
    """Only the death of an ingress, or of a model that is not idempotent, excuses an error."""
    said = str(error)
    if isinstance(error, WrongAnswerError):
        return "wrong"
    if took_s >= PATIENCE_S - 1:
        return "hung"
    if hurt in VICTIMS and hurt != IDEMPOTENT and "died" in said:
        return "told of a death"
    broken = not isinstance(error, InferenceServerException) or "UNAVAILABLE" in said
    return "cut off by a killed ingress" if hurt == "ingress" and broken else "lost"


def main():
    seconds = 60 * float(sys.argv[1] if sys.argv[1:] else 20)
    nodes = Cluster()
    for name in ("near", "far"):
        nodes.add_node(num_cpus=1, resources={name: 100}, include_dashboard=False)
    ray.init(nodes.address, log_to_driver=False)
    flags = ["--model-control-mode=explicit", "--load-model=*", "--ingress-replicas=2"]
    with tempfile.TemporaryDirectory() as folder:
        write_models(repo := Repository(Path(folder, "models")))
        Path(folder, "keys").write_text(KEYS)
        flags.append(f"--api-keys={folder}/keys")
        with cluster.Deployed(repo, "--force-cpu=true", POOL, *PLACES, *flags) as server:
            soak = Soak(server, repo)
            soak.run(seconds / 10)
            warm = soak.holdings()
            soak.run(seconds * 9 / 10)
            end = soak.holdings()
    ray.shutdown()
    nodes.shutdown()
    failed = dict.fromkeys(("lost", "wrong", "hung"), 0)
    print("\nCalls:", failed | soak.outcomes)
    for example, count in soak.examples.most_common(10):
        print(f"{count:6} {example}")
    for name, times in soak.healing_s.items():
        print(f"{name} served again after {min(times):.1f} to {max(times):.1f} s")
    for name in warm:
        print(f"{name}: {warm[name]:.0f} after the first tenth, {end[name]:.0f} at the end")
    return int(bool(soak.examples))


if __name__ == "__main__":
    sys.exit(main())

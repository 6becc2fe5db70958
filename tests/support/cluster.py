"""Looking into the Ray cluster that the test's process is connected to."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import ray
from ray import serve
from ray._private import internal_api
from ray.serve.context import _get_global_client

from tests.support.processes import MantaServe
from tests.support.repository import SHARED

CONFORMANCE = SHARED / "conformance"
needs_conformance = pytest.mark.skipif(
    not CONFORMANCE.exists(), reason="the conformance cases are absent"
)


def conformance_flags():
    groups = ("core", "pipelines", "operations") if CONFORMANCE.exists() else ()
    flags = ["--model-control-mode=explicit", "--load-model=*", "--allow-client-shm=true"]
    flags.append("--cache-config=local,size=1048576")
    return flags + [f"--model-repository={CONFORMANCE}/models/{group}" for group in groups]


def check_conformance(server, *groups):
    client = server.client
    addresses = [f"--http=127.0.0.1:{client.http_port}", f"--grpc=127.0.0.1:{client.grpc_port}"]
    addresses.append(f"--metrics=127.0.0.1:{client.metrics_port}")
    command = [sys.executable, "-B", CONFORMANCE / "check", *groups, *addresses]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


class Deployed(MantaServe):
    """`manta serve` on that cluster."""

    def __init__(self, repo, *flags, ports=None):
        address = ray.get_runtime_context().gcs_address
        models = ["--model-repository", repo.path] if repo else []
        super().__init__("--ray-address", address, *models, *flags, ports=ports)
        self.app = f"manta-{self.client.http_port}"

    def __enter__(self):
        try:
            self.await_output("Serving HTTP")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.wait()
        super().__exit__()


def model_apps(app):
    return sorted(name for name in serve.status().applications if name.startswith(f"{app}~"))


def deployments(app, name):
    """Serve's details of the application's deployments, and its models', that have this name."""
    found = _get_global_client().get_serve_details()["applications"]
    ours = (details for known, details in found.items() if known.partition("~")[0] == app)
    return [details["deployments"][name] for details in ours if name in details["deployments"]]


def pids(app, name):
    replicas = (replica for each in deployments(app, name) for replica in each["replicas"])
    return [replica["pid"] for replica in replicas if replica["state"] == "RUNNING"]


def kill_controller():
    os.kill(ray.get(_get_global_client()._controller.get_pid.remote()), signal.SIGKILL)


def store():
    """The object store's statistics, summed over the nodes."""
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats


def ports_reached(caller, replica):
    """The replica's TCP addresses to which a caller has a socket. One is that of Ray's worker."""
    reached = {x.raddr.port for x in psutil.Process(caller).net_connections("tcp") if x.raddr}
    theirs = psutil.Process(replica).net_connections("tcp")
    return {x.laddr for x in theirs if x.status == psutil.CONN_LISTEN and x.laddr.port in reached}

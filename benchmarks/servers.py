"""Starting each server on the benchmark's models, alone on the machine."""

import contextlib
import http.client
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.load import BenchmarkError, Ports

MODELS = Path(__file__).with_name("models")
_START_S = 600
SETTLE_S = 2
"""For the work of starting up to die down."""

COMMANDS = {
    "Manta": [str(Path(sys.executable).with_name("manta")), "serve"],
    "Triton": [
        "tritonserver",
        "--allow-metrics=false",
        # Otherwise its pool of shared memory grows in steps while the large tensors are timed.
        f"--backend-config=python,shm-default-byte-size={128 * 2**20}",
    ],
}


def free_ports() -> Ports:
    """Below those that the system hands out, which Ray could take while the server starts."""
    free = []
    for port in random.sample(range(20_000, 32_000), 50):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            free.append(port)
    return Ports(*free[:2])


@contextlib.contextmanager
def running(name: str, extra_flags: Sequence[str] = (), models: Path = MODELS) -> Iterator[Ports]:
    ports = free_ports()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        flags = {
            "model-repository": shutil.copytree(models, Path(folder, "models")),  # Triton writes.
            "http-address": "127.0.0.1",
            "grpc-address": "127.0.0.1",
            "http-port": ports.http,
            "grpc-port": ports.grpc,
        }
        command = [*COMMANDS[name], *(f"--{k}={v}" for k, v in flags.items()), *extra_flags]
        # Run from the project's folder, Triton would import Manta's triton_python_backend_utils.
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_S
            while not _is_ready(ports):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise BenchmarkError(f"{name} did not start:\n{log.read()}")
                time.sleep(0.2)
            time.sleep(SETTLE_S)
            yield ports
        finally:
            server.terminate()
            server.wait()


def _is_ready(ports: Ports) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports.http, 5)) as connection:
        try:
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == 200
        except OSError:
            return False

"""Trying `pool: ingress`. Only a whole server shows what the hop to a replica costs."""

import asyncio
import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any
from urllib.parse import quote

from serve_app.config.model_config import ModelConfig
from serve_app.config.model_config_json import config_to_dict
from serve_app.config.serve_options import INGRESS_POOL
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.core.messages import Request
from serve_app.core.tensors import DATATYPES, read, to_buffer
from serve_app.repository.pooling import choose_pool
from serve_app.repository.source import ModelSource
from serve_app.tools.tune.trial import Workload

NEEDS_S = 45
"""About how long two servers take to start, to be measured and to stop."""
_SLOWEST_MS, _SLOWEST_MS_FOR_A_MB = 5, 10
"""Beside a model that takes longer than their sum, the hop is lost in the noise."""
_ROUNDS, _TURN_S, _MOST_CLIENTS = 5, 0.4, 64
_STOP_S = 8
_LEAST_GAIN = 1.1
_IN_INGRESS = {"pool": INGRESS_POOL, "pool_python": True}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def why_not_tried(source: ModelSource, workload: Workload, request: Request, lone_ms: float) -> str:
    if source.pool == INGRESS_POOL:
        return "the model is there already"
    if source.own_options.pool:
        return f"its serve.yaml has pool: {source.own_options.pool}"
    settings = Settings(**_with_defaults(workload.settings, _IN_INGRESS))
    choice = choose_pool(source.config, source.own_options, bool(source.environment), settings)
    if choice.obstacle:
        return choice.obstacle
    megabytes = sum(tensor.nbytes for tensor in request.inputs.values()) / 1e6
    if lone_ms > _SLOWEST_MS + _SLOWEST_MS_FOR_A_MB * megabytes:
        return f"the model takes {lone_ms:.0f} ms, beside which the hop to it is small"
    return ""


def compare(
    manta: Sequence[str],
    workload: Workload,
    config: ModelConfig,
    request: Request,
    clients: int,
    deadline: float,
) -> dict[int, list[float]]:
    """By the number of clients, each round's rate in the ingress over that as the model is placed.

    Raises LoadError or TimeoutError.
    """
    message = _http_request(workload.name, request)
    gains: dict[int, list[float]] = {count: [] for count in (1, min(clients, _MOST_CLIENTS))}
    with contextlib.ExitStack() as stack:
        both = (workload.settings, _with_defaults(workload.settings, _IN_INGRESS))
        servers = [stack.enter_context(_server(manta, each, workload.name)) for each in both]
        for process, _ in servers:
            stack.callback(process.terminate)  # So that they stop side by side.
        for process, port in servers:
            _load(process, port, workload.name, config, deadline - _STOP_S)
        for _ in range(_ROUNDS):
            for count, measured in gains.items():
                turns = (_rate(port, message, count, deadline - _STOP_S) for _, port in servers)
                before, after = map(asyncio.run, turns)
                measured.append(after / before)
    return gains


def verdict(gains: dict[int, list[float]]) -> str:
    """It wins if it surely gains with some number of clients, and loses with none."""
    figures = " and ".join(
        f"{median(rounds) - 1:+.0%} with {count} client{'s' * (count > 1)}"
        for count, rounds in gains.items()
    )
    said = f"In the ingress, a whole server gave {figures}"
    is_sure = any(median(x) > _LEAST_GAIN and sorted(x)[1] > 1 for x in gains.values())
    if not is_sure or any(median(x) < 1 / _LEAST_GAIN for x in gains.values()):
        return f"{said}, so the model is best left where it is."
    return (
        f"{said}. Add `pool: {INGRESS_POOL}` to the model's serve.yaml if you trust it: there a "
        "crash resets clients' connections, and its code can read the API keys."
    )


def _with_defaults(settings: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    defaults = Settings(**settings).model_defaults.model_dump(mode="json", exclude_unset=True)
    return settings | {"model_defaults": defaults | options}


def _flags(settings: dict[str, Any]) -> Iterator[str]:
    for name, value in Settings(**settings).model_dump(mode="json", exclude_unset=True).items():
        if name == "backend_config":
            value = [f"{x},{k}={v}" for x, given in value.items() for k, v in given.items()]
        for each in value if isinstance(value, list) else [value]:
            text = each if isinstance(each, str) else json.dumps(each)
            yield f"--{name.replace('_', '-')}={text}"


@contextlib.contextmanager
def _server(
    manta: Sequence[str], settings: dict[str, Any], name: str
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """A server on loopback, and its port. It has every model but the one that is tuned."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    others = [each for each in settings["load_model"] if each != name]
    own = {"http_port": port, "allow_grpc": False, "allow_metrics": False, "load_model": others}
    command = [*manta, "serve", *_flags(settings | own)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as it:
        try:
            yield it, port
        finally:
            it.terminate()


def _load(
    process: subprocess.Popen[bytes], port: int, name: str, config: ModelConfig, deadline: float
) -> None:
    url = f"http://127.0.0.1:{port}/v2/repository/models/{quote(name, safe='')}/load"
    body = json.dumps({"parameters": {"config": json.dumps(config_to_dict(config))}}).encode()
    while (left_s := deadline - time.monotonic()) > 0:
        if process.poll() is not None:
            raise LoadError("a server did not start")
        try:
            _DIRECT.open(url, body, left_s).close()
            return
        except urllib.error.HTTPError as error:
            raise LoadError(json.load(error)["error"]) from None
        except OSError:
            time.sleep(0.2)
    raise TimeoutError


def _http_request(name: str, request: Request) -> bytes:
    data = {key: to_buffer(read(tensor)) for key, tensor in request.inputs.items()}
    inputs = [
        {"name": key, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        | {"parameters": {"binary_data_size": len(data[key])}}
        for key, tensor in request.inputs.items()
    ]
    parameters = {**request.parameters, "binary_data_output": True}
    text = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    body = b"".join([text, *data.values()])
    head = (
        f"POST /v2/models/{quote(name, safe='')}/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Inference-Header-Content-Length: {len(text)}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def _rate(port: int, message: bytes, clients: int, deadline: float) -> float:
    """Over bare sockets, since an HTTP library would take longer than the server does."""
    began = time.monotonic()

    async def client() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        answers = 0
        with contextlib.closing(writer):
            while time.monotonic() < began + _TURN_S or not answers:
                writer.write(message)
                head = await reader.readuntil(b"\r\n\r\n")
                length = head.partition(b"\r\nContent-Length: ")[2].partition(b"\r")[0]
                body = await reader.readexactly(int(length))
                if not head.startswith(b"HTTP/1.1 200"):
                    raise LoadError(json.loads(body)["error"])
                answers += 1
        return answers

    try:
        async with asyncio.timeout(deadline - began):
            answers = await asyncio.gather(*(client() for _ in range(clients)))
    except (ConnectionError, asyncio.IncompleteReadError):
        raise LoadError("the server's ingress died") from None
    return sum(answers) / (time.monotonic() - began)

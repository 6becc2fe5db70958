"""Load from wrk and h2load, which leave the cores to the server as a Python client would not."""

import contextlib
import http.client
import itertools
import re
import statistics
import struct
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from benchmarks.workloads import Tensors, Workload

API_KEY = "benchmark"
_SPLIT = "Inference-Header-Content-Length"
_ON_A_STREAM = 200
"""Requests that are sent on each stream, with no wait for their answers."""
_WRK_SCRIPT = """
local requests, sent = {}, 0
function init(args)
  for i = 1, tonumber(args[1]) do requests[i] = io.open(i, "rb"):read("*a") end
end
function request() sent = sent + 1; return requests[sent % #requests + 1] end
function done(run, latency) local e = run.errors
  print("TOTALS", run.requests, run.duration, run.bytes,
        e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(99))
end
"""
_WRK_SCRIPT_FOR_ONE = re.sub(  # Without `request`, wrk does not copy the bytes each time.
    "function request.*", 'wrk.format = function() return requests[1] or "" end', _WRK_SCRIPT
)


class BenchmarkError(Exception):
    pass


class Ports(NamedTuple):
    http: int
    grpc: int


class Measured(NamedTuple):
    rate: float
    """Requests per second."""
    p99_ms: float | None = None
    cpu_us: float | None = None
    """CPU time for each request, summed over all the server's processes."""


def measure(
    workload: Workload,
    ports: Ports,
    seconds: int,
    at_each_end: Callable[[], object] = tuple,
) -> Measured:
    """The very bytes that make the load are sent before and after it, and the outputs compared.

    Under load, every answer must succeed, and be about as long as those that were compared.
    """
    over_grpc = workload.protocol in ("grpc", "stream")
    ask, generate = (_ask_grpc, h2load) if over_grpc else (_ask_http, wrk)

    def check() -> list[int]:
        return [ask(workload, ports, *case) for case in workload.cases()]

    with tempfile.TemporaryDirectory() as folder:
        sizes = check()
        generate(workload, ports, 1, sizes, Path(folder))  # To warm up.
        ask(workload, ports, *workload.cases()[0])  # It queues behind what that left.
        at_each_end()
        measured = generate(workload, ports, seconds * workload.longer, sizes, Path(folder))
        at_each_end()
        check()
    return measured


def _compare(workload: Workload, result, outputs: Tensors) -> None:
    for name, expected in outputs.items():
        got = result.as_numpy(name)
        if got.shape != expected.shape or not np.allclose(got, expected, atol=1e-4):
            raise BenchmarkError(f"{workload.key}: output {name} is wrong")


def _key_of(workload: Workload) -> dict[str, str]:
    return {"authorization": f"Bearer {API_KEY}"} if workload.has_key else {}


def http_request(workload: Workload, inputs: Tensors, outputs: Tensors) -> tuple[str, bytes, dict]:
    binary = workload.protocol == "binary"
    given = [
        triton_http.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype))
        for name, x in inputs.items()
    ]
    for each, x in zip(given, inputs.values(), strict=True):
        each.set_data_from_numpy(x, binary)
    wanted = [triton_http.InferRequestedOutput(name, binary) for name in outputs]
    body, split = triton_http.InferenceServerClient.generate_request_body(given, wanted)
    path = f"/v2/models/{workload.model}/infer"
    headers = {_SPLIT: str(split)} if binary else {"Content-Type": "application/json"}
    headers |= _key_of(workload)
    return path, body if isinstance(body, bytes) else body.encode(), headers


def _ask_http(workload: Workload, ports: Ports, inputs: Tensors, outputs: Tensors) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports.http, 60)) as connection:
        connection.request("POST", *http_request(workload, inputs, outputs))
        reply = connection.getresponse()
        body, split = reply.read(), reply.headers[_SPLIT]
    if reply.status != 200:
        raise BenchmarkError(f"{workload.key}: status {reply.status}: {body!r}")
    parse = triton_http.InferenceServerClient.parse_response_body
    _compare(workload, parse(body, header_length=split and int(split)), outputs)
    return len(body)


def wrk(workload: Workload, ports: Ports, seconds: int, sizes: list[int], folder: Path) -> Measured:
    kinds = list(itertools.product(workload.copies, workload.cases()))
    for number, (suffix, case) in enumerate(kinds, 1):
        path, body, headers = http_request(replace(workload, model=workload.model + suffix), *case)
        headers |= {"Host": "127.0.0.1", "Content-Length": len(body)}
        lines = [f"POST {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        (folder / str(number)).write_bytes("\r\n".join(lines).encode() + body)
    (folder / "load.lua").write_text(_WRK_SCRIPT if len(kinds) > 1 else _WRK_SCRIPT_FOR_ONE)
    options = f"-t1 -c{workload.clients} -d{seconds}s --timeout 30s -s load.lua"
    url = f"http://127.0.0.1:{ports.http}"
    report = _run(["wrk", *options.split(), url, "--", str(len(kinds))], folder)
    count, microseconds, received, failed, p99 = map(float, report.split("TOTALS")[1].split())
    if failed or (seconds > 1 and not count) or received < count * min(sizes):
        raise BenchmarkError(f"{workload.key}: requests failed under load\n{report}")
    # Of mixed lengths, a server that leaves the long ones unanswered gains nothing.
    worth = min(count, received / statistics.mean(sizes))
    return Measured(worth / microseconds * 1e6, p99 / 1000)


def grpc_request(workload: Workload, inputs: Tensors):
    request = service_pb2.ModelInferRequest(model_name=workload.model)
    for name, x in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(x.dtype), shape=x.shape)
        request.raw_input_contents.append(x.tobytes())
    return request


def _ask_grpc(workload: Workload, ports: Ports, inputs: Tensors, outputs: Tensors) -> int:
    request, options = grpc_request(workload, inputs), [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}", options) as channel:
        metadata = list(_key_of(workload).items())
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        if workload.protocol == "stream":
            (reply,) = stub.ModelStreamInfer(iter([request]), 60, metadata)
        else:
            reply = stub.ModelInfer(request, 60, metadata)
    _compare(workload, triton_grpc.InferResult(getattr(reply, "infer_response", reply)), outputs)
    return reply.ByteSize()


def h2load(
    workload: Workload, ports: Ports, seconds: int, sizes: list[int], folder: Path
) -> Measured:
    method, each = ("Stream", _ON_A_STREAM) if workload.protocol == "stream" else ("", 1)
    message = grpc_request(workload, workload.cases()[0][0]).SerializeToString()
    (folder / "body").write_bytes((struct.pack(">BI", 0, len(message)) + message) * each)
    url = f"http://127.0.0.1:{ports.grpc}/inference.GRPCInferenceService/Model{method}Infer"
    options = f"-c1 -m{workload.clients} -D{seconds} -d body"
    headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    for name, value in _key_of(workload).items():
        headers += ["-H", f"{name}: {value}"]
    report = _run(["h2load", *options.split(), *headers, url], folder)
    count, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", report).groups())
    # h2load cannot see a gRPC status, but a failed call carries no message.
    answers = int(re.search(r"\((\d+)\) data", report)[1]) / (5 + sizes[0])
    if failed or not answers or answers < count * each:
        raise BenchmarkError(f"{workload.key}: calls failed under load\n{report}")
    return Measured(answers / seconds)


def _run(command: list[str], folder: Path) -> str:
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout

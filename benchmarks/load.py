"""Load from wrk and h2load, which leave the cores to the server as a Python client would not."""

import contextlib
import http.client
import json
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.workloads import Workload

_SPLIT = "Inference-Header-Content-Length"


class BenchmarkError(Exception):
    pass


@dataclass(frozen=True)
class Ports:
    http: int
    grpc: int


def measure(workload: Workload, ports: Ports, seconds: int) -> float:
    """Requests per second.

    The very bytes that make the load are sent before and after it, and the outputs compared.
    Under load, every answer must succeed and be as long as the one that was compared.
    """
    check, generate = (_ask_grpc, _h2load) if workload.protocol == "grpc" else (_ask_http, _wrk)
    with tempfile.TemporaryDirectory() as folder:
        size = check(workload, ports)
        generate(workload, ports, 1, size, Path(folder))  # To warm up.
        rate = generate(workload, ports, seconds, size, Path(folder))
        check(workload, ports)
    return rate


def _compare(workload: Workload, result) -> None:
    for name, expected in workload.outputs.items():
        if not np.array_equal(result.as_numpy(name), expected):
            raise BenchmarkError(f"{workload.key}: output {name} is wrong")


def _http_request(workload: Workload) -> tuple[str, bytes, dict[str, str]]:
    binary = workload.protocol == "binary"
    inputs = [
        triton_http.InferInput(name, list(x.shape), "FP32").set_data_from_numpy(x, binary)
        for name, x in workload.inputs.items()
    ]
    outputs = [triton_http.InferRequestedOutput(name, binary) for name in workload.outputs]
    body, split = triton_http.InferenceServerClient.generate_request_body(inputs, outputs)
    path = f"/v2/models/{workload.model}/infer"
    headers = {_SPLIT: str(split)} if binary else {"Content-Type": "application/json"}
    return path, body if isinstance(body, bytes) else body.encode(), headers


def _ask_http(workload: Workload, ports: Ports) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports.http, 60)) as connection:
        connection.request("POST", *_http_request(workload))
        reply = connection.getresponse()
        body, split = reply.read(), reply.headers[_SPLIT]
    if reply.status != 200:
        raise BenchmarkError(f"{workload.key}: status {reply.status}: {body!r}")
    parse = triton_http.InferenceServerClient.parse_response_body
    _compare(workload, parse(body, header_length=split and int(split)))
    return len(body)


def _wrk(workload: Workload, ports: Ports, seconds: int, size: int, folder: Path) -> float:
    path, body, headers = _http_request(workload)
    url = f"http://127.0.0.1:{ports.http}{path}"
    (folder / "body").write_bytes(body)
    (folder / "load.lua").write_text(
        'wrk.method = "POST"\n'
        'wrk.body = io.open("body", "rb"):read("*a")\n'
        + "".join(f"wrk.headers[{json.dumps(k)}] = {json.dumps(v)}\n" for k, v in headers.items())
        + "function done(run) local e = run.errors\n"
        '  print("TOTALS", run.requests, run.duration, run.bytes,\n'
        "        e.connect + e.read + e.write + e.status + e.timeout) end\n"
    )
    options = f"-t1 -c{workload.clients} -d{seconds}s --timeout 30s -s load.lua"
    report = _run(["wrk", *options.split(), url], folder)
    count, microseconds, received, failed = map(float, report.split("TOTALS")[1].split())
    if failed or not count or received < count * size:
        raise BenchmarkError(f"{workload.key}: requests failed under load\n{report}")
    return count / microseconds * 1e6


def _grpc_request(workload: Workload):
    request = service_pb2.ModelInferRequest(model_name=workload.model)
    for name, x in workload.inputs.items():
        request.inputs.add(name=name, datatype="FP32", shape=x.shape)
        request.raw_input_contents.append(x.tobytes())
    return request


def _ask_grpc(workload: Workload, ports: Ports) -> int:
    with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}") as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(_grpc_request(workload), timeout=60)
    _compare(workload, triton_grpc.InferResult(reply))
    return reply.ByteSize()


def _h2load(workload: Workload, ports: Ports, seconds: int, size: int, folder: Path) -> float:
    message = _grpc_request(workload).SerializeToString()
    (folder / "body").write_bytes(struct.pack(">BI", 0, len(message)) + message)
    url = f"http://127.0.0.1:{ports.grpc}/inference.GRPCInferenceService/ModelInfer"
    options = f"-c1 -m{workload.clients} -D{seconds} -d body"
    headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    report = _run(["h2load", *options.split(), *headers, url], folder)
    count, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", report).groups())
    # h2load cannot see a gRPC status, but a failed call carries no message.
    received = int(re.search(r"\((\d+)\) data", report)[1])
    if failed or not count or received < count * size:
        raise BenchmarkError(f"{workload.key}: calls failed under load\n{report}")
    return count / seconds


def _run(command: list[str], folder: Path) -> str:
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout

"""What many models cost, in processes and in a pool: `python -m benchmarks.many_models [PART]`."""

import contextlib
import http.client
import json
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.load import BenchmarkError, measure
from benchmarks.servers import DIGITS, Running, free_ports, running
from benchmarks.workloads import Workload

POOLED = "--model-defaults={pool: main}"
ON_DEMAND = "--model-defaults={pool: main, load: on_demand}"
EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")
BUDGET_MB, LARGE_MB = 400, 20

_PIXELS = np.zeros((1, 64), np.float32)
_INPUT = {"name": "pixels", "datatype": "FP32", "shape": [1, 64], "data": [0] * 64}
_MLSERVER = Path(__file__).with_name("peers") / "mlserver"


@contextlib.contextmanager
def copies_of_digits(count: int, for_mlserver: bool = False) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            model = shutil.copytree(DIGITS / "digits", Path(folder, f"m{number}"))
            if for_mlserver:
                given = {"name": model.name, "implementation": "onnx_model.OnnxModel"}
                given["parameters"] = {"uri": str(model / "1/model.onnx")}
                (model / "model-settings.json").write_text(json.dumps(given))
        for file in ("settings.json", "onnx_model.py") if for_mlserver else ():
            shutil.copy(_MLSERVER / file, folder)
        yield Path(folder)


def call_ms(port: int, path: str, body: str | None = None) -> float:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 120)) as connection:
        began = time.monotonic()
        headers = {"Content-Type": "application/json"}
        connection.request("GET" if body is None else "POST", path, body, headers)
        answer = connection.getresponse()
        text = answer.read()
    if answer.status != 200:
        raise BenchmarkError(f"{path} answered {text!r}")
    return 1000 * (time.monotonic() - began)


def infer_ms(server: Running, number: int) -> float:
    return call_ms(
        server.ports.http, f"/v2/models/m{number}/infer", json.dumps({"inputs": [_INPUT]})
    )


def reload_ms(server: Running, models: Path) -> float:
    def once() -> float:
        (models / "m0/1/model.onnx").touch()
        return call_ms(server.ports.http, "/v2/repository/models/m0/load", "")

    return median(once() for _ in range(9))


def show_costs(title: str, server: Running, count: int) -> None:
    """Of a server, once each of its first `count` models has answered."""
    for number in range(count):
        infer_ms(server, number)
    costs = f"{server.memory_mb():.0f} MB, {server.idle_cores():.2f} cores when idle"
    print(f"{title}: ready in {server.start_s:.1f} s, {costs}", flush=True)


def processes() -> None:
    for count in (1, 50):
        with copies_of_digits(count) as models, running("Manta", models) as server:
            show_costs(f"{count} in a process each", server, count)


def resident() -> None:
    with copies_of_digits(1000) as models, running("Manta", models, [POOLED, *EXPLICIT]) as server:
        show_costs("1,000 in a pool", server, 1000)
        print(f"  a reload: {reload_ms(server, models):.0f} ms")
        session = onnxruntime.InferenceSession(models / "m0/1/model.onnx")
        case = ({"pixels": _PIXELS}, {"probabilities": session.run(None, {"pixels": _PIXELS})[0]})
        one = Workload("one", "", "m1", lambda: [case], "json", 64)
        spread = replace(one, copies=tuple(f"{number:02}" for number in range(100)))
        rounds = [[measure(x, server.ports, 2).rate for x in (one, spread)] for _ in range(5)]
        rates = " and ".join(f"{median(each):,.0f}" for each in zip(*rounds, strict=True))
        share = median(many / single for single, many in rounds)
        print(f"  64 clients on one model and on 100: {rates} a second, a share of {share:.2f}")


def on_demand() -> None:
    metrics_port = free_ports().http
    flags = [ON_DEMAND, f"--metrics-port={metrics_port}"]
    with copies_of_digits(10_000) as models:
        with running("Manta", models, [*flags, *EXPLICIT]) as server:
            show_costs("10,000 on demand", server, 0)
            first, *cold = (infer_ms(server, number) for number in range(0, 10_000, 50))
            usual = f"median {median(cold):.0f} ms, p99 {quantiles(cold, n=100)[-1]:.0f} ms"
            print(f"  a cold model's answer: {usual}; the first of all {first:.0f} ms")
            print(f"  a reload: {reload_ms(server, models):.0f} ms")
            for port, path, body in (
                (server.ports.http, "/v2/repository/index", ""),
                (metrics_port, "/metrics", None),
                (metrics_port, "/status.json", None),
            ):
                print(f"  {path}: {median(call_ms(port, path, body) for _ in range(5)):.0f} ms")
        with running("Manta", models, [*flags, "--model-control-mode=poll"]) as server:
            before = server.cpu_s()
            time.sleep(60)
            print(f"  polling every 15 s: {(server.cpu_s() - before) / 60:.2f} cores in all")


def without_configs() -> None:
    with copies_of_digits(10_000) as models:
        for config in models.glob("*/config.pbtxt"):
            config.unlink()
        with running("Manta", models, [ON_DEMAND]) as server:
            print(f"10,000 on demand with no config: ready in {server.start_s:.1f} s")
            cold = [infer_ms(server, number) for number in range(0, 10_000, 50)]
            print(f"  a model's first answer: median {median(cold):.0f} ms")


def write_large_model(folder: Path) -> None:
    columns = LARGE_MB * 2**20 // (64 * 4)
    weights = np.random.default_rng().random((64, columns), np.float32)
    nodes = [
        helper.make_node("MatMul", ["pixels", "weights"], ["wide"]),
        helper.make_node("ReduceMax", ["wide"], ["y"]),
    ]
    takes = [helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, [1, 64])]
    gives = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 1])]
    graph = helper.make_graph(
        nodes, "m", takes, gives, [numpy_helper.from_array(weights, "weights")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "1").mkdir(parents=True)
    onnx.save(model, folder / "1/model.onnx")
    (folder / "config.pbtxt").write_text(
        'input { name: "pixels" data_type: TYPE_FP32 dims: [1, 64] }\n'
        'output { name: "y" data_type: TYPE_FP32 dims: [1, 1] }'
    )


def over_budget() -> None:
    """Sixteen clients choose among the models by Zipf's law, for 30 s. Any failure ends it."""
    count, stop = 5 * BUDGET_MB // LARGE_MB, threading.Event()
    chances = 1 / np.arange(1, count + 1)

    def ask(seed: int) -> int:
        chance, answered = np.random.default_rng(seed), 0
        while not stop.is_set():
            infer_ms(server, chance.choice(count, p=chances / chances.sum()))
            answered += 1
        return answered

    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            write_large_model(Path(folder, f"m{number}"))
        flags = [ON_DEMAND, f"--pools={{main: {{max_resident_bytes: {BUDGET_MB} MiB}}}}"]
        with running("Manta", Path(folder), flags) as server, ThreadPoolExecutor(16) as clients:
            idle_mb, seen_mb, deadline = server.memory_mb(), [], time.monotonic() + 30
            answers = clients.map(ask, range(16))
            while time.monotonic() < deadline:
                seen_mb.append(server.memory_mb() - idle_mb)
                time.sleep(0.2)
            stop.set()
            shares = f"{median(seen_mb) / BUDGET_MB:.2f}, at most {max(seen_mb) / BUDGET_MB:.2f}"
            print(f"Five times the budget: {sum(answers):,} answers and no failure")
            print(f"  memory above the idle server, as a share of the budget: median {shares}")


def mlserver() -> None:
    if not shutil.which("mlserver"):
        print("mlserver is not on PATH: pipx install mlserver, with onnxruntime")
        return
    for count in (1000, 10_000):
        with copies_of_digits(count, True) as models, running("MLServer", models) as server:
            show_costs(f"MLServer with {count:,}", server, count)


PARTS = {
    part.__name__: part
    for part in (processes, resident, on_demand, without_configs, over_budget, mlserver)
}

if __name__ == "__main__":
    try:
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
    except BenchmarkError as error:
        sys.exit(str(error))

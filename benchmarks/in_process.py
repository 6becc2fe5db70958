"""What `Server` adds to a call on a tiny ONNX model: `python -m benchmarks.in_process`."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

from serve_app import Server

MODELS = Path(__file__).parents[1] / "examples/digits/models"


def median_us(call: Callable[[], object], count: int = 2000) -> float:
    times = []
    for _ in range(count):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times)


def main() -> None:
    feed = {"pixels": np.random.default_rng(0).random((1, 64), np.float32)}
    session = ort.InferenceSession(
        MODELS / "digits/1/model.onnx", providers=["CPUExecutionProvider"]
    )
    with Server(MODELS) as server:
        if not np.array_equal(
            server.infer("digits", feed)["probabilities"], session.run(None, feed)[0]
        ):
            raise SystemExit("the answers differ")
        ways: dict[str, Callable[[], object]] = {
            "ONNX Runtime": lambda: session.run(None, feed),
            "infer": lambda: server.infer("digits", feed),
            "submit, then result": lambda: server.submit("digits", feed).result(),
        }
        rounds = [{name: median_us(call) for name, call in ways.items()} for _ in range(5)]
    for name in ways:
        print(f"{name}: {statistics.median(each[name] for each in rounds):.0f} µs")


if __name__ == "__main__":
    main()

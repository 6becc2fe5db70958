"""MiniLM: its requests, its model for each server, and ONNX Runtime called directly."""

import functools
import shutil
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

_BATCH_SIZES = (1, 4, 8, 16, 32)


@functools.cache
def _weights() -> str:
    from huggingface_hub import hf_hub_download  # The GPU benchmark's machine lacks it.

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@functools.cache
def _session() -> ort.InferenceSession:
    return ort.InferenceSession(_weights(), providers=["CPUExecutionProvider"])


def _inputs(rows: int, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(length).integers(1000, 20_000, (rows, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def case(length: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    inputs = _inputs(1, length)
    return inputs, {"last_hidden_state": _session().run(None, inputs)[0]}


def install(server: str, repository: Path) -> None:
    model = shutil.copytree(Path(__file__).parent / server / "minilm", repository / "minilm")
    (model / "1").mkdir(exist_ok=True)
    shutil.copyfile(_weights(), model / "1/model.onnx")


def _rate(rows: int, length: int, seconds: float) -> float:
    inputs, count = _inputs(rows, length), 0
    _session().run(None, inputs)
    began = time.perf_counter()
    while (took := time.perf_counter() - began) < seconds:
        _session().run(None, inputs)
        count += rows
    return count / took


@functools.cache
def _best_batch_size(length: int) -> int:
    return max(_BATCH_SIZES, key=lambda rows: _rate(rows, length, 1))


def direct(length: int, seconds: float) -> float:
    """Sentences per second, at the batch size that gives the most."""
    return _rate(_best_batch_size(length), length, seconds)

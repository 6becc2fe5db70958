"""What is measured, and the right answer to each."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    model: str
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    protocol: Literal["json", "binary", "grpc"]
    clients: int
    target: float | None = None
    """The least share of Triton's rate that Manta should reach."""


def _values(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).random(shape, np.float32)


_A, _B = _values(2, 1, 16)
_ADDSUB = ("addsub", {"A": _A, "B": _B}, {"SUM": _A + _B, "DIFF": _A - _B})


def _identity(model: str, nbytes: int) -> tuple[str, dict, dict]:
    x = _values(nbytes // 4)
    return model, {"X": x}, {"Y": x}


WORKLOADS = [
    Workload("json-64", "Add and subtract, HTTP JSON, 64 clients", *_ADDSUB, "json", 64, 0.5),
    Workload("json-1", "Add and subtract, HTTP JSON, 1 client", *_ADDSUB, "json", 1, 0.35),
    Workload("grpc-64", "Add and subtract, gRPC, 64 in flight", *_ADDSUB, "grpc", 64, 0.2),
    Workload(
        "600kb",
        "600 KB in and out, binary HTTP, 1 client",
        *_identity("identity", 600_000),
        "binary",
        1,
        0.3,
    ),
    Workload(
        "16mb",
        "16 MB in and out, binary HTTP, 1 client",
        *_identity("identity", 16_000_000),
        "binary",
        1,
        0.7,
    ),
]
for _model, _title in (("ensemble", "Three-step ensemble"), ("chain", "BLS chain of three calls")):
    WORKLOADS += [
        Workload(
            f"{_model}-small",
            f"{_title}, 64 bytes, HTTP JSON, 1 client",
            *_identity(_model, 64),
            "json",
            1,
        ),
        Workload(
            f"{_model}-16mb",
            f"{_title}, 16 MB, binary HTTP, 1 client",
            *_identity(_model, 16_000_000),
            "binary",
            1,
        ),
    ]

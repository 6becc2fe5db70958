"""What is measured, on which servers, and the right answer to each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from benchmarks import minilm

Tensors = dict[str, np.ndarray]

TRITON, MANTA = "Triton", "Manta"
IN_INGRESS, POOLED, NO_RAY = "Manta, in the ingress", "Manta, pooled", "Manta, no Ray"
OVER_TCP, BY_CALLS = "Manta, over TCP", "Manta, by actor calls"
NO_CONFIG = "Manta, no config"
WITH_HAPROXY = "Ray Serve, HAProxy"


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    model: str
    cases: Callable[[], list[tuple[Tensors, Tensors]]]
    """The inputs that are sent in turn, each with its outputs."""
    protocol: Literal["json", "binary", "grpc", "stream"]
    clients: int
    others: tuple[str, ...] = ()
    """The servers that it runs on beside Triton, Manta, and Manta with `pool: ingress`."""
    copies: tuple[str, ...] = ("",)
    """What follows `model` in the name of each model that the load is spread over."""
    has_key: bool = False
    longer: int = 1
    """How many times longer it is measured, so that many batches fit."""

    @property
    def servers(self) -> tuple[str, ...]:
        return (TRITON, MANTA, IN_INGRESS, *self.others)


def _values(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).random(shape, np.float32)


def _addsub() -> list[tuple[Tensors, Tensors]]:
    a, b = _values(2, 1, 16)
    return [({"A": a, "B": b}, {"SUM": a + b, "DIFF": a - b})]


def echo(nbytes: int) -> Callable[[], list[tuple[Tensors, Tensors]]]:
    return lambda: [({"X": _values(nbytes // 4)}, {"Y": _values(nbytes // 4)})]


def _sentences(*lengths: int) -> Callable[[], list[tuple[Tensors, Tensors]]]:
    return functools.cache(lambda: [minilm.case(length) for length in lengths])


_SMALL = ("addsub", _addsub)
_OTHER_SERVERS = ("MLServer", "Ray Serve", WITH_HAPROXY)
_BETWEEN_NODES = (OVER_TCP, BY_CALLS)
_MIXED = np.random.default_rng(0).permutation(range(8, 129, 4))

# fmt: off
WORKLOADS = [
    Workload("json-64", "Add and subtract, HTTP JSON, 64 clients", *_SMALL, "json", 64,
             (*_BETWEEN_NODES, NO_RAY, "Bare", *_OTHER_SERVERS)),
    Workload("json-1", "The same, 1 client", *_SMALL, "json", 1,
             (*_BETWEEN_NODES, NO_RAY, "Bare", *_OTHER_SERVERS)),
    Workload("grpc-64", "Add and subtract, gRPC unary, 64 in flight", *_SMALL, "grpc", 64,
             ("MLServer",)),
    Workload("grpc-1", "The same, 1 in flight", *_SMALL, "grpc", 1, ("Bare",)),
    Workload("stream", "The same, 4 gRPC streams", *_SMALL, "stream", 4),
    Workload("600kb", "600 KB in and out, binary HTTP, 1 client", "identity", echo(600_000),
             "binary", 1, (*_BETWEEN_NODES, "Bare")),
    Workload("600kb-grpc", "The same, gRPC", "identity", echo(600_000), "grpc", 1, ("Bare",)),
    Workload("4mb", "4 MB in and out, binary HTTP, 1 client", "identity", echo(4_000_000),
             "binary", 1, _BETWEEN_NODES),
    Workload("16mb", "16 MB in and out, binary HTTP, 1 client", "identity", echo(16_000_000),
             "binary", 1),
    Workload("16mb-grpc", "The same, gRPC", "identity", echo(16_000_000), "grpc", 1),
    Workload("ensemble-small", "Three-step ensemble, 64 bytes, HTTP JSON, 1 client", "ensemble",
             echo(64), "json", 1, (POOLED, "Bare")),
    Workload("ensemble-16mb", "The same, 16 MB, binary HTTP", "ensemble", echo(16_000_000),
             "binary", 1, (POOLED,)),
    Workload("chain-small", "BLS chain of three calls, 64 bytes, HTTP JSON, 1 client", "chain",
             echo(64), "json", 1, (POOLED,)),
    Workload("chain-16mb", "The same, 16 MB, binary HTTP", "chain", echo(16_000_000), "binary", 1,
             (POOLED,)),
    Workload("minilm", "MiniLM, 32 tokens, binary HTTP, 16 clients", "minilm", _sentences(32),
             "binary", 16, (NO_CONFIG, "ONNX Runtime"), longer=2),
    Workload("minilm-4", "The same, 4 clients", "minilm", _sentences(32), "binary", 4,
             (NO_CONFIG,), longer=2),
    Workload("minilm-mixed", "The same, 8 to 128 tokens, 32 clients", "minilm",
             _sentences(*_MIXED), "binary", 32, longer=3),
]
# fmt: on
BY_KEY = {workload.key: workload for workload in WORKLOADS}

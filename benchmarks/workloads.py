"""What is measured, the right answer to each, and what Manta is held to."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from benchmarks import minilm

Tensors = dict[str, np.ndarray]


class Target(NamedTuple):
    """The least multiple of a peer's rate that Manta should reach."""

    times: float
    peer: str = "Triton"


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    model: str
    cases: Callable[[], list[tuple[Tensors, Tensors]]]
    """The inputs that are sent in turn, each with its outputs."""
    protocol: Literal["json", "binary", "grpc", "stream"]
    clients: int
    target: Target | None = None
    peers: tuple[str, ...] = ("Triton", "Bare")
    manta: str = "Manta"
    copies: tuple[str, ...] = ("",)
    """What follows `model` in the name of each model that the load is spread over."""
    has_key: bool = False
    longer: int = 1
    """How many times longer it is measured, so that many batches fit."""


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
_JSON_PEERS = ("Triton", "Bare", "MLServer", "Ray Serve")
_IN_A_POOL = (Target(1.2), ("Triton",), "Manta, pooled")
_MIXED = np.random.default_rng(0).permutation(range(8, 129, 4))

# fmt: off
WORKLOADS = [
    Workload("json-64", "Add and subtract, HTTP JSON, 64 clients", *_SMALL, "json", 64,
             Target(1.5), _JSON_PEERS),
    Workload("json-1", "The same, 1 client", *_SMALL, "json", 1, Target(1), _JSON_PEERS),
    Workload("no-link", "The same, 64 clients, local link off", *_SMALL, "json", 64,
             Target(30, "Ray Serve"), ("Ray Serve",), manta="Manta, link off"),
    Workload("grpc-64", "Add and subtract, gRPC unary, 64 in flight", *_SMALL, "grpc", 64,
             Target(1.5), ("Triton", "Bare", "MLServer")),
    Workload("grpc-1", "The same, 1 in flight", *_SMALL, "grpc", 1, Target(1)),
    Workload("stream", "The same, 4 gRPC streams", *_SMALL, "stream", 4, Target(1.5), ("Triton",)),
    Workload("600kb", "600 KB in and out, binary HTTP, 1 client", "identity", echo(600_000),
             "binary", 1, Target(1.5)),
    Workload("600kb-grpc", "The same, gRPC", "identity", echo(600_000), "grpc", 1, Target(1)),
    Workload("4mb", "4 MB in and out, binary HTTP, 1 client", "identity", echo(4_000_000),
             "binary", 1),
    Workload("16mb", "16 MB in and out, binary HTTP, 1 client", "identity", echo(16_000_000),
             "binary", 1, Target(1.2)),
    Workload("16mb-grpc", "The same, gRPC", "identity", echo(16_000_000), "grpc", 1, Target(1)),
    Workload("ensemble-small", "Three-step ensemble, 64 bytes, HTTP JSON, 1 client", "ensemble",
             echo(64), "json", 1, Target(0.9)),
    Workload("ensemble-16mb", "The same, 16 MB, binary HTTP", "ensemble", echo(16_000_000),
             "binary", 1, Target(1)),
    Workload("pool-ensemble-small", "In a pool: the ensemble, 64 bytes", "ensemble", echo(64),
             "json", 1, *_IN_A_POOL),
    Workload("pool-ensemble-16mb", "In a pool: the ensemble, 16 MB", "ensemble", echo(16_000_000),
             "binary", 1, *_IN_A_POOL),
    Workload("chain-small", "BLS chain of three calls, 64 bytes, HTTP JSON, 1 client", "chain",
             echo(64), "json", 1, Target(0.9)),
    Workload("chain-16mb", "The same, 16 MB, binary HTTP", "chain", echo(16_000_000), "binary", 1,
             Target(1)),
    Workload("pool-chain-small", "In a pool: the chain, 64 bytes", "chain", echo(64), "json", 1,
             *_IN_A_POOL),
    Workload("pool-chain-16mb", "In a pool: the chain, 16 MB", "chain", echo(16_000_000), "binary",
             1, *_IN_A_POOL),
    Workload("minilm", "MiniLM, 32 tokens, binary HTTP, 16 clients", "minilm", _sentences(32),
             "binary", 16, Target(0.9, "ONNX Runtime"), ("Triton", "ONNX Runtime"), longer=2),
    Workload("minilm-mixed", "The same, 8 to 128 tokens, 32 clients", "minilm",
             _sentences(*_MIXED), "binary", 32, Target(1.2), ("Triton",), longer=4),
]
# fmt: on
BY_KEY = {workload.key: workload for workload in WORKLOADS}

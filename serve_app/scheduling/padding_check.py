"""Trying, as a model loads, whether padding changes its answer."""

import time

import numpy as np

from serve_app.config.model_config import ModelConfig
from serve_app.config.signature import Signature, TensorSpec
from serve_app.core.errors import describe
from serve_app.core.log import logger
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import Array, read
from serve_app.scheduling.job import Executor, Job, Send
from serve_app.scheduling.padding import Padding

_LENGTH, _PADDED_LENGTH = 8, 16
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 1e-2
"""As a share of an output's largest value."""


def why_padding_is_unsafe(config: ModelConfig, padding: Padding, executor: Executor) -> str:
    """Run a made-up request plain and padded, on a model that returns its responses.

    Gives "" if the answers agree, or if the model refuses the plain one, which shows nothing.
    """
    signature = Signature(config)
    try:
        plain = _run(executor, _request(signature, padding))
    except Exception:  # A runtime may raise anything.
        logger.debug("the model refused a made-up request", exc_info=True)
        return ""
    request = _request(signature, padding)
    padding.pad(request, _PADDED_LENGTH)
    try:
        padded = padding.trim(_run(executor, request), _PADDED_LENGTH, _LENGTH)
    except Exception as error:
        return f"the model fails on a padded request: {describe(error)}"
    if padded.error is not None:
        return str(padded.error)
    for name, tensor in plain.outputs.items():
        if not _are_alike(read(tensor), read(padded.outputs[name])):
            return f"padding changes its output {name!r}; check the values in `padding`"
    return ""


def _request(signature: Signature, padding: Padding) -> Request:
    inputs = {name: _values(spec, padding) for name, spec in signature.inputs.items()}
    return Request(dict(inputs), tuple(signature.outputs))


def _values(spec: TensorSpec, padding: Padding) -> Array:
    """Values that most models take, and that are not the padding's."""
    shape = [1, *(_LENGTH if size == -1 else size for size in spec.model_shape[1:])]
    if spec.dtype.hasobject:
        return np.full(shape, b"hello", object)
    if spec.dtype.kind in "fV":
        return np.random.default_rng(0).uniform(0.5, 1, shape).astype(spec.dtype)
    return np.full(shape, padding.values.get(spec.name) != 1, spec.dtype)


def _run(executor: Executor, request: Request) -> Response:
    def no_stream(job: Job) -> Send:
        raise AssertionError

    (response,) = executor.execute([Job(request, lambda _: None, time.monotonic())], no_stream)
    assert response is not None
    if response.error is not None:
        raise response.error
    return response


def _are_alike(plain: Array, padded: Array) -> bool:
    if plain.shape != padded.shape or plain.dtype.kind not in "fV":
        return np.array_equal(plain, padded)
    tolerance = _TOLERANCE_IN_16_BITS if plain.itemsize == 2 else _TOLERANCE
    plain, padded = plain.astype(np.float64), padded.astype(np.float64)
    largest = np.abs(plain[np.isfinite(plain)]).max(initial=0)
    return np.allclose(plain, padded, 0, tolerance * largest, equal_nan=True)

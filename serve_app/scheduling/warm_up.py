"""`model_warmup`: the batches that each instance runs before it takes traffic."""

import math
import queue
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from serve_app.config.hidden_tensors import with_hidden_tensors
from serve_app.config.model_config import ConfigError, ModelConfig, datatype_of
from serve_app.config.signature import Signature
from serve_app.core.errors import RequestError, describe
from serve_app.core.messages import Request, Response
from serve_app.core.tensors import BYTES, Array, DType, from_buffer, zeros
from serve_app.scheduling.job import Executor, Job

_MAX_ELEMENTS = 2**31


def warm_up(config: ModelConfig, directory: Path, executor: Executor) -> None:
    """Run the config's warm-up samples. Call this on the instance's thread."""
    for sample in config.model_warmup:
        try:
            make_request = _request_factory(config, sample, directory)
            # As in Triton, a batch of n is n requests, and a batch_size of 0 skips the sample.
            size = sample.batch_size if config.max_batch_size else min(sample.batch_size, 1)
            if not size:
                continue
            for _ in range(max(1, sample.count)):
                _run(executor, [make_request() for _ in range(size)])
        except Exception as error:
            cause = error if isinstance(error, RequestError | OSError) else describe(error)
            message = f"the warm-up {sample.name!r} failed: {cause}"
            raise ConfigError(message, "model_warmup", f'"{sample.name}"') from None


def _request_factory(config: ModelConfig, sample: Any, directory: Path) -> Callable[[], Request]:
    if sample.batch_size > max(1, config.max_batch_size):
        raise RequestError(f"its batch_size exceeds max_batch_size, {config.max_batch_size}")
    signature, with_controls = Signature(config), Signature(with_hidden_tensors(config))
    inputs = {}
    for name, given in sorted(sample.inputs.items()):
        if not given.data_type or min(given.dims, default=0) < 0:
            raise RequestError(f"input {name!r} needs a data_type, and dims with no -1")
        shape = [1, *given.dims] if config.max_batch_size else list(given.dims)
        if math.prod(shape) > _MAX_ELEMENTS:
            raise RequestError(f"input {name!r} has more than {_MAX_ELEMENTS} elements")
        known = signature if name in signature.inputs else with_controls
        dtype = known.check_input(name, datatype_of(given), shape)
        inputs[name] = _data(name, given, dtype, shape, directory)

    def make_request() -> Request:
        request = Request({name: array.copy() for name, array in inputs.items()})
        signature.prepare(request)
        return request

    return make_request


def _data(name: str, given: Any, dtype: DType, shape: list[int], directory: Path) -> Array:
    if given.input_data_file:
        data = (directory / "warmup" / given.input_data_file).read_bytes()
        length = None if dtype is BYTES else math.prod(shape) * dtype.itemsize
        return from_buffer(name, dtype, shape, data[:length])
    if given.WhichOneof("input_data_type") is None:
        raise RequestError(f"input {name!r} needs zero_data, random_data or input_data_file")
    if not given.random_data or dtype is BYTES:
        return zeros(shape, dtype)
    # Not random bytes, which make NaNs, and indices that no model has.
    values = np.random.default_rng().random(shape)
    return (values if dtype.kind in "fV" else values.round()).astype(dtype)


def _run(executor: Executor, requests: list[Request]) -> None:
    arrived: queue.SimpleQueue[Response] = queue.SimpleQueue()
    jobs = [Job(request, arrived.put, time.monotonic()) for request in requests]
    for response in filter(None, executor.execute(jobs, lambda job: arrived.put)):
        arrived.put(response)
    unfinished = sum(not job.reschedule for job in jobs)
    while unfinished:
        response = arrived.get()
        if response.error is not None:
            raise response.error
        if response.final:
            unfinished -= 1

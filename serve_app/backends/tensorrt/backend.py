"""Runs `model.plan`. Instances are threads on one engine."""

import copy
import queue
from typing import Any

import tensorrt as trt

from serve_app.backends.base import Context
from serve_app.backends.graph import check_batch_limit
from serve_app.backends.stacking import StackingBackend
from serve_app.backends.staging import GPU, RunOnGpu
from serve_app.backends.tensorrt.engine import Engine
from serve_app.backends.tensorrt.profiles import OutOfRange, choose, largest_batch, wanted_profiles
from serve_app.backends.tensorrt.runner import Runner
from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.gpu import driver
from serve_app.core.messages import Response, failure
from serve_app.core.tensors import DTYPES
from serve_app.scheduling.job import Job, OpenStream

_STRATEGY = "execution_context_allocation_strategy"


class TensorRtBackend(StackingBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.device.kind == "CPU":
            raise LoadError("the model is placed on the CPU, but TensorRT runs only on a GPU")
        strategy = context.text(_STRATEGY) or "STATIC"
        if strategy not in ("STATIC", "ON_PROFILE_CHANGE"):
            message = f"parameter {_STRATEGY} must be STATIC or ON_PROFILE_CHANGE"
            raise ConfigError(message, f'"{_STRATEGY}"')
        self._strategy = getattr(trt.ExecutionContextAllocationStrategy, strategy)
        try:
            driver.synchronize(GPU)
        except RequestError as error:
            raise LoadError(f"TensorRT needs a GPU and the NVIDIA driver: {error}") from None
        self._engine = Engine(context)
        indices = wanted_profiles(context.config, self._engine.native.num_optimization_profiles)
        self._profiles = {index: self._engine.profile(index) for index in indices}
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()

    def complete_config(self) -> None:
        config = self.context.config
        batching = copy.deepcopy(config)
        self._engine.batching_graph().complete_each(batching, largest_batch(self._profiles))
        if batching.max_batch_size:
            config.CopyFrom(batching)
        else:
            self._engine.graph.complete_each(config, 0)

    def prepare(self, config: ModelConfig) -> None:
        engine = self._engine
        for name, tensor in engine.graph.outputs.items():  # Also those that the config leaves out.
            if tensor.datatype not in DTYPES:
                raise LoadError(f"the engine's output {name!r} is {tensor.datatype}, unsupported")
        graph = engine.batching_graph() if config.max_batch_size else engine.graph
        graph.check(config)
        ragged = config.batch_input or any(entry.allow_ragged_batch for entry in config.input)
        if not ragged:
            check_batch_limit(config, largest_batch(self._profiles), "the engine")
        self._scalars = graph.scalars(config)
        for _ in self.context.device.instances:
            self._idle.put(Runner(engine, self._profiles, self._strategy))

    def execute(self, batch: list[Job], open_stream: OpenStream) -> list[Response]:
        """Halve a batch that fits no profile, since its requests may. Nothing has run by then."""
        try:
            return super().execute(batch, open_stream)
        except OutOfRange as error:
            if len(batch) == 1:
                return [failure(str(error), Code.INVALID_ARG)]
        half = len(batch) // 2
        return self.execute(batch[:half], open_stream) + self.execute(batch[half:], open_stream)

    def run(self, inputs: dict[str, Any], names: list[str], keep_on_gpu: bool = False) -> list[Any]:
        inputs = inputs | {name: inputs[name].reshape(()) for name in self._scalars}
        profile = choose(self._profiles, inputs)
        runner = self._idle.get()
        try:
            return runner.run(profile, inputs, names, keep_on_gpu)
        finally:
            self._idle.put(runner)

    def staged_run(self) -> RunOnGpu:
        return lambda inputs, names, stream: self.run(inputs, names, keep_on_gpu=True)

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get()

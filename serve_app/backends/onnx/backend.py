"""Runs `model.onnx`. Instances are threads, which share their sessions."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from serve_app.backends.base import Context
from serve_app.backends.graph import Graph, GraphTensor
from serve_app.backends.onnx import zipmap
from serve_app.backends.onnx.binding import ELEMENT_TYPES, run_bound
from serve_app.backends.onnx.providers import load_providers, require_started, wanted_providers
from serve_app.backends.onnx.threads import Overlap, thread_counts
from serve_app.backends.stacking import StackingBackend
from serve_app.backends.staging import Local, RunOnGpu
from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.gpu.driver import Stream
from serve_app.core.tensors import BF16, DATATYPES, Array, strings

_ONNX_BFLOAT16 = ELEMENT_TYPES[BF16]
_DATATYPES = {f"tensor({dtype.name})": name for dtype, name in DATATYPES.items()}
_DATATYPES |= {"tensor(float)": "FP32", "tensor(double)": "FP64", "tensor(string)": "BYTES"}
_Level = ort.GraphOptimizationLevel
_LEVELS = {-1: _Level.ORT_ENABLE_BASIC, 1: _Level.ORT_ENABLE_EXTENDED, 2: _Level.ORT_DISABLE_ALL}
_SESSION_SWITCHES = (
    "session.use_device_allocator_for_initializers",
    "session.intra_op.allow_spinning",
    "session.inter_op.allow_spinning",
)
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"


class OnnxBackend(StackingBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        alone, side_by_side = thread_counts(context)
        self._session = self._shared_session = _open_session(context, alone)
        if side_by_side != alone:
            self._shared_session = _open_session(context, side_by_side)
        self._overlap = Overlap()
        self._options = ort.RunOptions()
        if devices := context.text(_ARENA_SHRINKAGE):
            self._options.add_run_config_entry(_ARENA_SHRINKAGE, devices)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._graph = Graph(_read_tensors(inputs), _read_tensors(outputs))

    def complete_config(self) -> None:
        self._graph.complete(self.context.config, self.context.default_max_batch_size)

    def prepare(self, config: ModelConfig) -> None:
        graph = self._graph
        graph.inputs |= _read_tensors(self._session.get_overridable_initializers(), optional=True)
        graph.check(config)
        self._scalars = graph.scalars(config)
        self.text_inputs = [n for n, tensor in graph.inputs.items() if tensor.datatype == "BYTES"]
        self._gives_bf16 = any(graph.outputs[out.name].datatype == "BF16" for out in config.output)

    def symbolic_shapes(self) -> dict[str, Sequence[int | str | None]]:
        nodes = (*self._session.get_inputs(), *self._session.get_outputs())
        return {node.name: node.shape for node in nodes}

    def close(self) -> None:
        # The backend is in a cycle, which would hold the weights.
        del self._session, self._shared_session

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        feed = {
            name: _to_runtime(array.reshape(()) if name in self._scalars else array)
            for name, array in inputs.items()
        }
        if self._shared_session is self._session:
            return self._run_in(self._session, feed, names)
        with self._overlap as is_shared:
            return self._run_in(self._shared_session if is_shared else self._session, feed, names)

    def _run_in(
        self, session: ort.InferenceSession, feed: dict[str, Any], names: list[str]
    ) -> list[Array]:
        try:
            if self._gives_bf16:
                values = {name: _as_ort_value(value) for name, value in feed.items()}
                outputs = session.run_with_ort_values(names, values, self._options)
            else:
                outputs = session.run(names, feed, self._options)
        except Exception as error:  # The runtime's exceptions share no base class.
            raise RequestError(f"ONNX Runtime failed: {error}", Code.INTERNAL) from None
        return [_from_runtime(output) for output in outputs]

    def staged_run(self) -> RunOnGpu | None:
        nodes = (*self._session.get_inputs(), *self._session.get_outputs())
        are_numbers = all(_DATATYPES.get(node.type, "BYTES") != "BYTES" for node in nodes)
        return self._run_on_gpu if are_numbers else None

    def _run_on_gpu(self, inputs: dict[str, Local], names: list[str], _: Stream) -> list[Local]:
        feed = {name: x.reshape(()) if name in self._scalars else x for name, x in inputs.items()}
        try:
            return run_bound(self._session, feed, names, self._options)
        except Exception as error:  # The runtime's exceptions share no base class.
            raise RequestError(f"ONNX Runtime failed: {error}", Code.INTERNAL) from None


def _to_runtime(array: Array) -> Any:
    if array.dtype != BF16:
        return array
    bits = np.require(array, requirements=["C", "A"]).view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BFLOAT16)


def _as_ort_value(value: Any) -> ort.OrtValue:
    return value if isinstance(value, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(value)


def _from_runtime(value: Any) -> Array:
    if not isinstance(value, ort.OrtValue):
        array: Array = value
    elif value.element_type() == _ONNX_BFLOAT16:  # The runtime has no NumPy type for it.
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        array = np.frombuffer(data, BF16).reshape(value.shape())
    else:
        array = value.numpy()
    if array.dtype.hasobject:
        array = strings([item.encode() for item in array.flat], array.shape)
    return np.atleast_1d(array)


def _read_tensors(nodes: list[Any], optional: bool = False) -> dict[str, GraphTensor]:
    """Describe a session's inputs or outputs. The runtime reports an unknown rank as a scalar."""
    tensors = {}
    for node in nodes:
        wrapped = node.type.startswith("optional(")
        kind = node.type.removeprefix("optional(")[:-1] if wrapped else node.type
        shape = tuple(size if isinstance(size, int) else -1 for size in node.shape)
        tensors[node.name] = GraphTensor(_DATATYPES.get(kind, kind), shape, optional or wrapped)
    return tensors


def _open_session(context: Context, threads: int) -> ort.InferenceSession:
    # A model whose weights lie in files of their own is a folder.
    file = context.file / "model.onnx" if context.file.is_dir() else context.file
    wanted = wanted_providers(context)
    options = _session_options(context, threads)
    providers = load_providers(wanted, options)
    try:
        session = ort.InferenceSession(str(file), options, providers, enable_fallback=False)
        if zipmap.gives_maps(session.get_outputs()):
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(file.parent))
            model = zipmap.without_zipmap(file)
            session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:  # The runtime's exceptions share no base class.
        raise LoadError(f"ONNX Runtime cannot load {file}: {error}") from None
    require_started(wanted, session)
    return session


def _session_options(context: Context, threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = context.number("inter_op_thread_count", 0)
    if context.switch("execution_mode", False):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = context.switch("enable_mem_arena", not context.in_pool)
    options.enable_mem_pattern = context.switch("enable_mem_pattern", True)
    level = context.config.optimization.graph.level
    options.graph_optimization_level = _LEVELS.get(level, _Level.ORT_ENABLE_ALL)
    for key in _SESSION_SWITCHES:
        if context.text(key) is not None:
            options.add_session_config_entry(key, str(int(context.switch(key, False))))
    for library in context.config.model_operations.op_library_filename:
        options.register_custom_ops_library(library)
    return options

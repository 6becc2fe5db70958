"""Runs `model.xml`, or another file that OpenVINO reads. Instances are threads on one model."""

import functools
import threading
from typing import Any

import numpy as np

from serve_app.backends.base import Context
from serve_app.backends.openvino import options, shaping
from serve_app.backends.openvino.graph import Graph
from serve_app.backends.openvino.runtime import cause_of, ov, trying_to
from serve_app.backends.stacking import StackingBackend
from serve_app.config.image_inputs import ANY_SIZE, InputBounds
from serve_app.config.model_config import ModelConfig
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.log import logger
from serve_app.core.tensors import BF16, Array, strings, zeros

_SHAPES_KEPT = 8


class _CompiledModel:
    """A compiled model that any thread may run. Each thread gets its own infer request."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._local = threading.local()

    def run(self, inputs: dict[int, Array], outputs: list[int]) -> list[Array]:
        try:
            if not hasattr(self._local, "request"):
                self._local.request = self._model.create_infer_request()
            request = self._local.request
            # A tensor borrows its array's memory, so these must outlive the call.
            arrays = {i: np.require(a, requirements=["C", "A", "W"]) for i, a in inputs.items()}
            for index, array in arrays.items():
                request.set_input_tensor(index, _to_runtime(array))
            request.infer(share_outputs=True, decode_strings=False)
            return [_from_runtime(request.get_output_tensor(index)) for index in outputs]
        except RuntimeError as error:
            raise RequestError(f"OpenVINO failed: {cause_of(error)}", Code.INTERNAL) from None


def _to_runtime(array: Array) -> Any:
    if array.dtype.hasobject:
        tensor = ov.Tensor(list(array.flat)) if array.size else ov.Tensor(ov.Type.string, [0])
        tensor.shape = ov.Shape(array.shape)
        return tensor
    if array.dtype == BF16:
        return ov.Tensor(array.view(np.uint16), ov.Shape(array.shape), ov.Type.bf16)
    return ov.Tensor(array, shared_memory=bool(array.size))


def _from_runtime(tensor: Any) -> Array:
    """Copy an output to NumPy, since the next inference reuses its memory."""
    if tensor.element_type == ov.Type.string:
        array = strings(tensor.bytes_data.ravel().tolist(), list(tensor.shape))
    elif tensor.element_type == ov.Type.bf16:
        array = tensor.data.view(BF16).copy()
    else:
        array = tensor.data.copy()
    return np.atleast_1d(array)


class OpenVinoBackend(StackingBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._core = ov.Core()
        self._device = (context.text("TARGET_DEVICE") or "CPU").upper()
        self._properties = options.properties(context)
        name = context.config.name
        if context.device.kind == "GPU":
            logger.warning("%s: KIND_GPU has no effect: TARGET_DEVICE says where it runs", name)
        # The CPU plugin refuses it, and a config that has it should load all the same.
        if self._device == "CPU" and self._properties.pop("COMPILATION_NUM_THREADS", ""):
            logger.warning("%s: COMPILATION_NUM_THREADS has no effect on the CPU", name)
        if library := context.text("CPU_EXTENSION_PATH"):
            with trying_to(f"load CPU_EXTENSION_PATH {library}"):
                self._core.add_extension(library)
        # A mapped file that is overwritten while it serves would kill the process.
        self._core.set_property({"ENABLE_MMAP": False})
        with trying_to(f"read {context.file}"):
            model = self._core.read_model(context.file)
        inputs = options.table(context, "INPUT_NAMES", dict[str, str])
        outputs = options.table(context, "OUTPUT_NAMES", dict[str, str])
        self._graph = Graph(model, {"input": inputs, "output": outputs})
        for warning in self._graph.warnings:
            logger.warning("%s: %s", name, warning)
        self._auto_inputs = shaping.apply_parameters(self._graph, context)

    def complete_config(self) -> None:
        default = self.context.default_max_batch_size
        # These parameters say what the whole shape is, the batch included.
        shaped = self.context.text("BATCH_SIZE") or self.context.text("INPUT_SHAPES")
        self._graph.complete(self.context.config, 0 if shaped else default, self._auto_inputs)

    def prepare(self, config: ModelConfig) -> None:
        context, graph = self.context, self._graph
        config.ClearField("batch_input")
        config.ClearField("batch_output")
        keys = ("ENABLE_BATCH_PADDING", "SKIP_OV_DYNAMIC_BATCHSIZE")
        fixed_batch = any(options.is_yes(context, key) for key in keys)
        self._padded_rows: int = config.max_batch_size if fixed_batch else 0
        reshape = options.is_yes(context, "RESHAPE_IO_LAYERS")
        shaping.fit_to_config(graph, config, reshape, fixed_batch)
        self._inputs = {entry.name: graph.index("input", entry.name) for entry in config.input}
        self._outputs = {entry.name: graph.index("output", entry.name) for entry in config.output}
        ports = graph.ports("input")
        self._shapes = {name: ports[i].get_partial_shape() for name, i in self._inputs.items()}
        self.input_bounds = {
            name: _input_bounds(ports[index], index in self._auto_inputs)
            for name, index in self._inputs.items()
        }
        self._compiled = self._compile(graph.model)
        self._compiling = threading.Lock()
        self._compiled_for = functools.lru_cache(_SHAPES_KEPT)(self._recompile)

    def _compile(self, model: Any) -> _CompiledModel:
        with trying_to(f"compile the model for {self._device}"):
            return _CompiledModel(self._core.compile_model(model, self._device, self._properties))

    def _recompile(self, shapes: tuple[tuple[int, tuple[int, ...]], ...]) -> _CompiledModel:
        """Compile for these shapes of `auto` inputs. Not every model compiles with open sizes."""
        ports = self._graph.ports("input")
        wanted = {index: ov.PartialShape(list(shape)) for index, shape in shapes}
        if all(ports[i].get_partial_shape().compatible(shape) for i, shape in wanted.items()):
            return self._compiled
        try:
            with self._compiling:
                model = self._graph.model.clone()
                model.reshape(wanted)
                return self._compile(model)
        except (RuntimeError, LoadError) as error:
            given = {self._graph.names["input"][index]: list(shape) for index, shape in shapes}
            raise RequestError(f"the model cannot take {given}: {cause_of(error)}") from None

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        feed = {index: self._fit_input(name, inputs[name]) for name, index in self._inputs.items()}
        compiled = self._compiled
        if self._auto_inputs:
            shapes = tuple((i, feed[i].shape) for i in sorted(self._auto_inputs))
            compiled = self._compiled_for(shapes)
        outputs = compiled.run(feed, [self._outputs[name] for name in names])
        if self._padded_rows and inputs:
            rows = len(next(iter(inputs.values())))
            return [array[:rows] for array in outputs]
        return outputs

    def _fit_input(self, name: str, array: Array) -> Array:
        """Pad and check a stacked input. Its requests share a shape, so a refusal fits each."""
        limits = self.input_bounds[name]
        if not limits.bounds:
            return array.reshape(())
        if self._padded_rows > len(array):
            padding = zeros((self._padded_rows - len(array), *array.shape[1:]), array.dtype)
            array = np.concatenate([array, padding])
        if self._inputs[name] not in self._auto_inputs and not limits.takes(array.shape):
            given, wanted = list(array.shape), self._shapes[name]
            raise RequestError(f"input {name!r} has shape {given}, but the model takes {wanted}")
        return array


def _input_bounds(port: Any, auto: bool) -> InputBounds:
    bounds = [
        (size.min_length, ANY_SIZE[1] if size.max_length < 0 else size.max_length)
        for size in port.get_partial_shape()
    ]
    if auto and bounds:
        bounds[0] = ANY_SIZE
    layout = ov.layout_helpers.get_layout(port)
    letters = [letter for letter in "NHWC" if bounds and layout.has_name(letter)]
    axes = {letter: layout.get_index_by_name(letter) % len(bounds) for letter in letters}
    may_be_nhwc = all("NHWC"[axis % 4] == letter for letter, axis in axes.items())
    return InputBounds(tuple(bounds), may_be_nhwc)

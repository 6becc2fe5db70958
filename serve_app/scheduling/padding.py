"""Padded batching: requests of different lengths share a batch, and get back their own length.

A request's length is the size of the first variable dimension of its padded inputs. An output's
axis is cut back only if it is known to have that length: by `trim`, or by its name in the model.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from serve_app.config.model_config import ModelConfig
from serve_app.config.serve_options import ServeOptions
from serve_app.config.signature import Signature, TensorSpec
from serve_app.core import values
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.messages import Request, Response, failure
from serve_app.core.tensors import read
from serve_app.scheduling.job import Executor, Job, OpenStream, Send

_EXECUTION_COST = 64
"""What one more execution is taken to cost on a CPU, in positions of padding."""

_Shapes = Mapping[str, Sequence[int | str | None]]


class Padding:
    def __init__(
        self,
        config: ModelConfig,
        options: ServeOptions,
        on_cpu: bool,
        symbolic_shapes: _Shapes | None = None,
    ) -> None:
        """Raises LoadError if `padding` or `trim` does not suit the model."""
        if not (config.max_batch_size and config.HasField("dynamic_batching")):
            raise LoadError("padding needs dynamic_batching, and max_batch_size above 0")
        if config.model_transaction_policy.decoupled:
            raise LoadError("padding does not work for a decoupled model")
        if not options.padding:
            raise LoadError("trim has no meaning without padding")
        signature = Signature(config)
        preferred = set(config.dynamic_batching.preferred_batch_size)
        self._narrows = on_cpu and preferred <= {config.max_batch_size}
        length_names = set()
        self.axes: dict[str, int] = {}
        self.values: dict[str, Any] = {}
        for name, value in options.padding.items():
            spec = _named("padding", name, signature.inputs)
            if not (variable := _variable_axes(spec)):
                raise LoadError(f"padding: input {name!r} has no variable dimension")
            self.axes[name] = variable[0]
            if isinstance(size := _size_in_model(spec, variable[0], symbolic_shapes), str):
                length_names.add(size)
            try:
                self.values[name] = values.from_json(name, spec.dtype, [1], [value])[0]
            except RequestError as error:
                raise LoadError(f"padding: {error}") from None
        self._trimmed: dict[str, list[int]] = {}
        self.unknown: dict[str, list[int]] = {}
        """The outputs that may or may not follow the length, with their axes. Any bars padding."""
        for name, spec in signature.outputs.items():
            sizes = {n: _size_in_model(spec, n, symbolic_shapes) for n in _variable_axes(spec)}
            variable = [axis for axis, size in sizes.items() if not isinstance(size, int)]
            if name in options.trim or all(sizes[axis] in length_names for axis in variable):
                self._trimmed[name] = variable
            else:
                self.unknown[name] = variable
        for name, axes in options.trim.items():
            variable = _variable_axes(_named("trim", name, signature.outputs))
            if not set(axes) <= set(variable):
                raise LoadError(f"trim: the variable axes of {name!r} are {variable}, not {axes}")
            self._trimmed[name] = axes

    def length(self, request: Request) -> int | None:
        """A request's length. None if its inputs disagree: it then batches only with its shape."""
        inputs = request.inputs
        lengths = {inputs[name].shape[axis] for name, axis in self.axes.items() if name in inputs}
        return lengths.pop() if len(lengths) == 1 else None

    def narrow(self, batch: list[Job]) -> list[Job]:
        """Keep the first job and those near its length, if padding the rest would waste a CPU."""
        if not self._narrows or len(batch) == 1:
            return batch
        lengths = {job: self.length(job.request) or 0 for job in batch}
        kept = sorted(batch, key=lengths.__getitem__)
        while True:
            rows = itertools.accumulate(job.rows for job in kept)
            longest = lengths[kept[-1]]
            saved = [n * (longest - lengths[job]) for n, job in zip(rows, kept, strict=True)]
            if max(saved) <= _EXECUTION_COST:
                break
            cut = saved.index(max(saved)) + 1
            kept = kept[:cut] if batch[0] in kept[:cut] else kept[cut:]
        chosen = set(kept)
        for job in batch:
            job.skipped = job not in chosen
        return [job for job in batch if job in chosen]

    def pad(self, request: Request, length: int) -> None:
        for name in self.axes.keys() & request.inputs.keys():
            array = read(request.inputs[name])
            axis = self.axes[name]
            shape = (*array.shape[:axis], length, *array.shape[axis + 1 :])
            padded = request.inputs[name] = np.full(shape, self.values[name], array.dtype)
            padded[tuple(map(slice, array.shape))] = array

    def trim(self, response: Response, padded: int, length: int) -> Response:
        """Cut a response back to its request's length. It fails if it cannot be rid of padding."""
        for name, tensor in response.outputs.items():
            axes, shape = self._trimmed[name], tensor.shape
            if any(axis >= len(shape) or shape[axis] != padded for axis in axes):
                cause = (
                    f"output {name!r} has shape {list(shape)} in a batch padded to {padded}, so "
                    f"its axes {axes} cannot be cut back; correct `trim`, or remove `padding`"
                )
                return failure(cause, Code.INTERNAL)
            cuts = (slice(length if axis in axes else None) for axis in range(len(shape)))
            response.outputs[name] = read(tensor)[tuple(cuts)]
        return response

    def advice(self) -> str:
        """What to tell the operator of a model that has `unknown` outputs."""
        entries = ", ".join(f"{name!r}: {axes}" for name, axes in self.unknown.items())
        return (
            f"requests are not padded, since it is not known which axes of the outputs "
            f"{list(self.unknown)} have the input's length. Add `trim: {{{entries}}}`, and keep "
            "in each list only the axes that always do, which may be none"
        )


def _size_in_model(spec: TensorSpec, axis: int, shapes: _Shapes | None) -> int | str | None:
    """The size or the name that the model's file gives an axis, if any."""
    shape = (shapes or {}).get(spec.name, ())
    return (shape[axis] or None) if len(shape) == len(spec.model_shape) else None


def _named(key: str, name: str, specs: dict[str, TensorSpec]) -> TensorSpec:
    if name not in specs:
        raise LoadError(f"{key}: {name!r} is none of {list(specs)}")
    return specs[name]


def _variable_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.model_shape) if axis and size == -1]


class PaddedExecutor:
    def __init__(self, padding: Padding, inner: Executor) -> None:
        self._padding = padding
        self._inner = inner
        self.is_ready = inner.is_ready

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        lengths = [self._padding.length(job.request) or 0 for job in batch]
        longest = max(lengths)
        short = {job: n for job, n in zip(batch, lengths, strict=True) if n < longest}
        for job in short:
            self._padding.pad(job.request, longest)

        def trimmed(job: Job, response: Response) -> Response:
            if job in short:
                return self._padding.trim(response, longest, short[job])
            return response

        def open_trimming_stream(job: Job) -> Send:
            send = open_stream(job)
            return lambda response: send(trimmed(job, response))

        responses = zip(batch, self._inner.execute(batch, open_trimming_stream), strict=True)
        return [trimmed(job, response) if response else None for job, response in responses]

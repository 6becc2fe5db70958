"""What the sequence batcher adds to a request: control inputs, and the sequence's state."""

from pathlib import Path
from typing import Any

import numpy as np

from serve_app.config.hidden_tensors import ControlInput, controls
from serve_app.config.model_config import ConfigError, ModelConfig, datatype_of
from serve_app.core.errors import RequestError
from serve_app.core.messages import SEQUENCE_END, SEQUENCE_START, Request
from serve_app.core.tensors import BYTES, DTYPES, Array, Tensor, from_buffer, zeros


class SequenceInputs:
    def __init__(self, config: ModelConfig, directory: Path) -> None:
        self._model: str = config.name
        self._batch = (1,) if config.max_batch_size else ()
        self._controls = controls(config)
        self._id_type = next((c.dtype for c in self._controls if c.kind == "CORRID"), None)
        states = config.sequence_batching.state
        self._initial = {each.input_name: self._initial_state(each, directory) for each in states}
        self._input_of = {state.output_name: state.input_name for state in states}

    def _initial_state(self, state: Any, directory: Path) -> Array:
        dtype = DTYPES[datatype_of(state)]
        given = state.initial_state[0] if state.initial_state else None
        shape = (*self._batch, *(given.dims if given else (abs(size) for size in state.dims)))
        if given is None or not given.data_file:
            return zeros(shape, dtype)
        file = directory / "initial_state" / given.data_file
        try:
            return from_buffer(state.input_name, dtype, shape, file.read_bytes())
        except (OSError, RequestError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"the initial state {file} cannot be used: {cause}"
            raise ConfigError(message, f'"{given.data_file}"') from None

    def new_id(self, number: int) -> int | str:
        """An id of the kind that the model takes, for a sequence that the server starts."""
        return str(number) if self._id_type is BYTES else number

    def check_id(self, id: int | str) -> None:
        dtype = self._id_type
        if dtype is None:
            return
        if (dtype is BYTES) != isinstance(id, str):
            wanted = "a string" if dtype is BYTES else "a number"
            raise RequestError(f"model {self._model!r} needs {wanted} as its sequence_id")
        if isinstance(id, int) and id > np.iinfo(dtype).max:
            raise RequestError(f"model {self._model!r} needs a sequence_id that fits {dtype}")

    def add_to(self, request: Request, state: dict[str, Tensor]) -> None:
        if request.flags & SEQUENCE_START:
            state.update((name, array.copy()) for name, array in self._initial.items())
        request.inputs.update(state)
        for control in self._controls:
            request.inputs[control.name] = self._value(control, request)
        request.outputs += tuple(name for name in self._input_of if name not in request.outputs)

    def _value(self, control: ControlInput, request: Request) -> Array:
        value: Any = request.correlation_id
        if control.kind == "READY":
            value = control.values[1]
        elif control.kind != "CORRID":
            flag = SEQUENCE_START if control.kind == "START" else SEQUENCE_END
            value = control.values[1 if request.flags & flag else 0]
        elif isinstance(value, str):
            value = value.encode()
        return np.full((*self._batch, 1), value, control.dtype)

    def filler(self, like: Request) -> Request:
        """A request of zeros for an empty slot, so that the other slots keep their rows."""
        inputs: dict[str, Tensor] = {n: zeros(t.shape, t.dtype) for n, t in like.inputs.items()}
        for control in self._controls:
            if control.values:
                inputs[control.name] = np.full((*self._batch, 1), control.values[0], control.dtype)
        return Request(inputs, like.outputs)

    def keep_state(self, outputs: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        for output, input in self._input_of.items():
            if (tensor := outputs.get(output)) is not None:
                # A copy, since a view would keep its whole batch alive, and a model may write.
                state[input] = tensor.copy() if isinstance(tensor, np.ndarray) else tensor

"""A made-up request that fits a model: for the status page's `curl`, and `manta check --load`."""

import numpy as np

from serve_app.config.hidden_tensors import controls
from serve_app.config.signature import TensorSpec
from serve_app.core.messages import SEQUENCE_END, SEQUENCE_START, Request
from serve_app.core.tensors import BYTES
from serve_app.routing.ensemble import Ensemble
from serve_app.routing.served_model import ServedModel

VALUES = {"BYTES": "hello", "BOOL": False}
"""Any number is 1, since a mask or a length of 0 often fails."""
_SEQUENCE_ID = 2_000_000_011  # Fits every type of id. A likelier one might end a client's sequence.


def inputs(model: ServedModel) -> list[tuple[TensorSpec, list[int]]]:
    """The inputs that the model needs, or else its first, each with its smallest shape."""
    specs = model.signature.inputs
    needed = [specs[entry.name] for entry in model.config.input if not entry.optional]
    return [(x, [abs(size) for size in x.shape]) for x in needed or list(specs.values())[:1]]


def sequence_id(model: ServedModel) -> int | str | None:
    """A sequence id that the model, or one of an ensemble's steps, takes. None if none does."""
    if isinstance(model.servable, Ensemble):
        return next(filter(None, map(sequence_id, model.servable.models.values())), None)
    if not model.config.HasField("sequence_batching"):
        return None
    as_text = any(each.kind == "CORRID" and each.dtype is BYTES for each in controls(model.config))
    return str(_SEQUENCE_ID) if as_text else _SEQUENCE_ID


def request(model: ServedModel) -> Request:
    made = Request({})
    for spec, shape in inputs(model):
        value = VALUES.get(spec.datatype, 1)
        made.inputs[spec.name] = np.full(
            shape, value.encode() if isinstance(value, str) else value, spec.dtype
        )
    if (id := sequence_id(model)) is not None:
        made.correlation_id, made.flags = id, SEQUENCE_START | SEQUENCE_END
    return made

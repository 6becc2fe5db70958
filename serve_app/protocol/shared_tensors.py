"""Inputs and outputs whose parameters put them in shared memory."""

import math
from collections.abc import Sequence
from typing import Any

from serve_app.core import offload, parameters
from serve_app.core.errors import RequestError, quote
from serve_app.core.tensors import DATATYPES, Array, Buffer, DType, from_buffer
from serve_app.storage.shared_memory.region import RegionSlice
from serve_app.storage.shared_memory.registry import RegionRegistry

REGION = "shared_memory_region"
_MAX_INPUT_BYTES = 2**31  # As over gRPC. A sparse file of any size costs its client nothing.


def read_input(
    registry: RegionRegistry, name: str, dtype: DType, shape: Sequence[int], given: dict[str, Any]
) -> Array:
    """Copy an input out of the client's reach. Its region's parameters are popped from `given`."""
    place = _pop_slice(registry, given)
    needed = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and place.byte_size != needed:
        raise RequestError(
            f"input {name!r} has shared_memory_byte_size {place.byte_size}, "
            f"but {DATATYPES[dtype]} of shape {list(shape)} takes {needed}"
        )
    if place.byte_size > _MAX_INPUT_BYTES:
        raise RequestError(f"input {name!r} exceeds the limit of {_MAX_INPUT_BYTES} bytes")
    if dtype.hasobject and math.prod(shape) > offload.MANY_VALUES:
        offload.leave_loop()
    return from_buffer(name, dtype, shape, place.read())


def output_slice(registry: RegionRegistry, name: str, given: dict[str, Any]) -> RegionSlice:
    """Where an output goes. It is checked now too, so that a wrong request runs no model."""
    place = _pop_slice(registry, given)
    for other in ("classification", "binary_data"):
        if given.get(other):
            raise RequestError(f"output {quote(name)} has both {REGION} and {other}")
    place.check_writable()
    return place


def write_output(place: RegionSlice, name: str, data: Buffer) -> None:
    offload.stop_if_abandoned()  # A client that has left may be using that memory again.
    place.write(name, data)


def _pop_slice(registry: RegionRegistry, given: dict[str, Any]) -> RegionSlice:
    region = given.pop(REGION)
    if not isinstance(region, str):
        raise RequestError(f"parameter {REGION!r} must be a string, not {quote(region)}")
    offset = parameters.unsigned("shared_memory_offset", given.pop("shared_memory_offset", 0))
    size = parameters.unsigned("shared_memory_byte_size", given.pop("shared_memory_byte_size", 0))
    return registry.place(region, offset, size)

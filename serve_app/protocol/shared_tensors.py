"""Inputs and outputs whose parameters put them in shared memory.

The ingress copies a tensor in system shared memory itself. One on a GPU is left to the model's own
process if that sees the GPU, and is otherwise copied through the host by the `CudaCopier`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from serve_app.core import offload, parameters
from serve_app.core.errors import RequestError, quote
from serve_app.core.gpu.ipc import CudaSlice, InCudaRegion, check_output_fits
from serve_app.core.messages import Request
from serve_app.core.tensors import DATATYPES, Array, Buffer, DType, from_buffer, to_buffer
from serve_app.routing.served_model import ServedModel
from serve_app.storage.shared_memory.cuda_copier import CudaCopier
from serve_app.storage.shared_memory.registry import Place, RegionRegistry

REGION = "shared_memory_region"
_MAX_INPUT_BYTES = 2**31  # As over gRPC. A sparse file of any size costs its client nothing.


class SharedOutput(NamedTuple):
    byte_size: int
    write: Callable[[Buffer], None]


def add_input(
    registry: RegionRegistry,
    request: Request,
    name: str,
    dtype: DType,
    shape: Sequence[int],
    given: dict[str, Any],
) -> None:
    """Its region's parameters are popped from `given`. A copy is out of the client's reach."""
    place = _pop_slice(registry, given)
    needed = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and place.byte_size != needed:
        raise RequestError(
            f"input {name!r} has shared_memory_byte_size {place.byte_size}, "
            f"but {DATATYPES[dtype]} of shape {list(shape)} takes {needed}"
        )
    if place.byte_size > _MAX_INPUT_BYTES:
        raise RequestError(f"input {name!r} exceeds the limit of {_MAX_INPUT_BYTES} bytes")
    if isinstance(place, CudaSlice):
        request.inputs[name] = InCudaRegion(dtype, tuple(shape), place)
        request.cuda_outputs = request.cuda_outputs or {}
        return
    if dtype.hasobject and math.prod(shape) > offload.MANY_VALUES:
        offload.leave_loop()
    request.inputs[name] = from_buffer(name, dtype, shape, place.read())


def add_output(
    registry: RegionRegistry, request: Request, name: str, given: dict[str, Any]
) -> SharedOutput:
    """Where an output goes. It is checked now too, so that a wrong request runs no model."""
    place = _pop_slice(registry, given)
    for other in ("classification", "binary_data"):
        if given.get(other):
            raise RequestError(f"output {quote(name)} has both {REGION} and {other}")
    if isinstance(place, CudaSlice):
        request.cuda_outputs = (request.cuda_outputs or {}) | {name: place}
        return SharedOutput(place.byte_size, partial(_write_cuda, registry.cuda_copier, place))
    place.check_writable()
    return SharedOutput(place.byte_size, place.write)


def route_cuda_tensors(registry: RegionRegistry, request: Request, model: ServedModel) -> None:
    """Copy the inputs that the model's process cannot read, and keep the outputs it cannot write.

    A decoupled model's outputs are written here, each just before its response is sent.
    """
    for name, tensor in request.inputs.items():
        if isinstance(tensor, InCudaRegion) and (
            tensor.dtype.hasobject or not model.sees_gpu(tensor.place.region.gpu)
        ):
            offload.leave_loop()
            data = registry.cuda_copier.read(tensor.place)
            request.inputs[name] = from_buffer(name, tensor.dtype, tensor.shape, data)
    places = {} if model.decoupled else request.cuda_outputs or {}
    request.cuda_outputs = {name: x for name, x in places.items() if model.sees_gpu(x.region.gpu)}


def write_output(output: SharedOutput, name: str, tensor: Array | InCudaRegion) -> None:
    if isinstance(tensor, InCudaRegion):
        return  # The model's process has written it.
    offload.stop_if_abandoned()  # A client that has left may be using that memory again.
    data = to_buffer(tensor)
    check_output_fits(name, len(data), output.byte_size)
    output.write(data)


def _write_cuda(copier: CudaCopier, place: CudaSlice, data: Buffer) -> None:
    offload.leave_loop()
    copier.write(place, data)


def _pop_slice(registry: RegionRegistry, given: dict[str, Any]) -> Place:
    region = given.pop(REGION)
    if not isinstance(region, str):
        raise RequestError(f"parameter {REGION!r} must be a string, not {quote(region)}")
    offset = parameters.unsigned("shared_memory_offset", given.pop("shared_memory_offset", 0))
    size = parameters.unsigned("shared_memory_byte_size", given.pop("shared_memory_byte_size", 0))
    return registry.place(region, offset, size)

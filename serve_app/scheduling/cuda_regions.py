"""A model's side of CUDA shared memory: its process reads and writes the client's regions."""

from collections.abc import Sequence

import numpy as np

from serve_app.core.errors import RequestError
from serve_app.core.gpu import driver
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.gpu.ipc import CudaSlice, InCudaRegion, check_output_fits, open_region
from serve_app.core.messages import Request, Response, cancellation, failure
from serve_app.core.tensors import Tensor, read
from serve_app.scheduling.job import Executor, Job, OpenStream, Send


class CudaRegionExecutor:
    """Inputs become views of their regions. Outputs are copied to theirs before the response."""

    def __init__(self, inner: Executor) -> None:
        self._inner = inner
        self.is_ready = inner.is_ready

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        # For each job that uses regions: whether its caller takes the other outputs on the GPU.
        keeps = {j: j.request.keep_on_gpu for j in batch if j.request.cuda_outputs is not None}
        if not keeps:
            return self._inner.execute(batch, open_stream)
        refused = {job: error for job in keeps if (error := _open_inputs(job.request))}

        def written(job: Job, response: Response) -> Response:
            return _write_outputs(job.request, response, keeps[job]) if job in keeps else response

        def open_writing_stream(job: Job) -> Send:
            send = open_stream(job)
            return lambda response: send(written(job, response))

        valid = [job for job in batch if job not in refused]
        responses = self._inner.execute(valid, open_writing_stream) if valid else ()
        answers = {job: x and written(job, x) for job, x in zip(valid, responses, strict=True)}
        return [refused.get(job) or answers[job] for job in batch]


def _open_inputs(request: Request) -> Response | None:
    """Gives the error response if a region cannot be opened."""
    request.keep_on_gpu |= bool(request.cuda_outputs)
    try:
        for name, tensor in request.inputs.items():
            if isinstance(tensor, InCudaRegion):
                memory = open_region(tensor.place.region)
                start = memory.address + tensor.place.offset
                view = DeviceTensor(tensor.dtype, tensor.shape, memory.gpu, start, memory)
                # A kernel that reads a misaligned address ends all CUDA work in the process.
                request.inputs[name] = view.copy() if start % 16 else view
    except RequestError as error:
        return failure(str(error), error.code)
    return None


def _write_outputs(request: Request, response: Response, keep_on_gpu: bool) -> Response:
    if request.cancelled:  # A client that has left may be using that memory again.
        return response if not response.outputs else cancellation()
    places = request.cuda_outputs or {}
    try:
        for name, tensor in response.outputs.items():
            if name in places and not tensor.dtype.hasobject:  # The ingress writes strings.
                response.outputs[name] = _write(name, tensor, places[name])
            elif isinstance(tensor, DeviceTensor) and not keep_on_gpu:
                response.outputs[name] = tensor.to_host()
    except RequestError as error:
        response.outputs, response.error = {}, error.with_traceback(None)
    return response


def _write(name: str, tensor: Tensor, place: CudaSlice) -> InCudaRegion:
    check_output_fits(name, tensor.nbytes, place.byte_size)
    memory = open_region(place.region)
    held = tensor if isinstance(tensor, DeviceTensor) else np.ascontiguousarray(read(tensor))
    source = held.address if isinstance(held, DeviceTensor) else held.ctypes.data
    driver.copy(memory.gpu, memory.address + place.offset, source, tensor.nbytes)
    return InCudaRegion(tensor.dtype, tensor.shape, place)

"""Where a model wants the outputs of its call to lie."""

import dataclasses
import enum

from serve_app.backends.python import arguments
from serve_app.core.errors import RequestError
from serve_app.core.gpu import driver
from serve_app.core.gpu.device_tensor import DeviceTensor
from serve_app.core.messages import Response
from serve_app.core.tensors import Tensor, read


class MemoryType(enum.Enum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


@dataclasses.dataclass
class PreferredMemory:
    preferred_memory_type: MemoryType
    preferred_device_id: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.preferred_memory_type, MemoryType):
            wanted = "TRITONSERVER_MEMORY_CPU or TRITONSERVER_MEMORY_GPU"
            raise arguments.wrong("preferred_memory_type", wanted, self.preferred_memory_type)
        given = self.preferred_device_id
        self.preferred_device_id = arguments.integer("preferred_device_id", given, -1, 63)

    @property
    def _is_gpu(self) -> bool:
        return self.preferred_memory_type is MemoryType.TRITONSERVER_MEMORY_GPU

    def _move(self, response: Response) -> Response:
        """Strings stay on the CPU. So does everything if this process does not see that GPU."""
        gpu = self.preferred_device_id
        if self._is_gpu and 0 <= gpu < len(driver.usable_gpus()):
            try:
                response.outputs = {n: _to_gpu(x, gpu) for n, x in response.outputs.items()}
            except RequestError as error:
                response.outputs, response.error = {}, error.with_traceback(None)
        return response


def _to_gpu(tensor: Tensor, gpu: int) -> Tensor:
    if isinstance(tensor, DeviceTensor):
        return tensor if tensor.gpu == gpu else tensor.copy(gpu)
    return tensor if tensor.dtype.hasobject else DeviceTensor.from_host(read(tensor), gpu)

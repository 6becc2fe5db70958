"""The methods of the shared-memory extension."""

from typing import Any

from tritonclient.grpc import service_pb2 as pb

from serve_app.storage.shared_memory.registry import RegionRegistry, refuse_cuda


class SharedMemoryMethods:
    def __init__(self, registry: RegionRegistry) -> None:
        self._registry = registry

    async def status(self, message: Any) -> Any:
        regions = {each["name"]: each for each in self._registry.status(message.name)}
        return pb.SystemSharedMemoryStatusResponse(regions=regions)

    async def register(self, message: Any) -> Any:
        await self._registry.register(message.name, message.key, message.offset, message.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def unregister(self, message: Any) -> Any:
        await self._registry.unregister(message.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def cuda_status(self, message: Any) -> Any:
        return pb.CudaSharedMemoryStatusResponse()

    async def cuda_register(self, message: Any) -> Any:
        refuse_cuda()

    async def cuda_unregister(self, message: Any) -> Any:
        return pb.CudaSharedMemoryUnregisterResponse()

"""The methods that AMD Inference Server adds to the inference service."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from serve_app.config.access_rules import Category
from serve_app.protocol import amd, repository
from serve_app.routing.data_plane import DataPlane

_Method: TypeAlias = tuple[Any, Callable[[Any], Awaitable[Any]]]
_Empty = amd.MESSAGES["Empty"]


class AmdMethods:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane

    def table(self) -> dict[Category, dict[str, _Method]]:
        """Each with the type of its request."""
        return {
            Category.METADATA: {"HasHardware": (_Empty, self._has_hardware)},
            Category.MODEL_REPOSITORY: {
                "ModelList": (_Empty, self._list),
                "ModelLoad": (amd.MESSAGES["ModelLoadRequest"], self._load),
                "ModelUnload": (amd.MESSAGES["ModelUnloadRequest"], self._unload),
                "WorkerLoad": (_Empty, self._worker),
                "WorkerUnload": (_Empty, self._worker),
            },
        }

    async def _has_hardware(self, message: Any) -> Any:
        """It asks about FPGA kernels. An empty reply says no."""
        return _Empty()

    async def _list(self, message: Any) -> Any:
        return amd.MESSAGES["ModelListResponse"](models=amd.model_list(self._plane))

    async def _load(self, message: Any) -> Any:
        repository.refuse_version(message.version)
        amd.check_load(message.name, (entry.key for entry in message.parameters))
        await self._plane.control.load(message.name, None)
        return _Empty()

    async def _unload(self, message: Any) -> Any:
        repository.refuse_version(message.version)
        await self._plane.control.unload(message.name, False)
        return _Empty()

    async def _worker(self, message: Any) -> Any:
        amd.refuse_worker()

"""Server metadata, model metadata and model configuration, as both protocols report them."""

from typing import Any

from serve_app.config.signature import TensorSpec
from serve_app.core.version import __version__
from serve_app.routing.data_plane import DataPlane

_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "cuda_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
)


def server_metadata(plane: DataPlane) -> dict[str, Any]:
    return {"name": plane.settings.id, "version": __version__, "extensions": list(_EXTENSIONS)}


def model_metadata(plane: DataPlane, name: str, version: str) -> dict[str, Any]:
    model = plane.find(name, version)
    return {
        "name": model.name,
        "versions": [model.version] if version else list(plane.versions(name)),
        "platform": model.config.platform or model.config.backend,
        "inputs": [tensor_metadata(spec) for spec in model.signature.inputs.values()],
        "outputs": [tensor_metadata(spec) for spec in model.signature.outputs.values()],
    }


def tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": list(spec.shape)}

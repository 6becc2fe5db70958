"""Server metadata, model metadata and model configuration, as both protocols report them."""

from typing import Any

from tritonclient.grpc import service_pb2

from serve_app.config.hub_source import COMMIT_PARAMETER
from serve_app.config.signature import TensorSpec
from serve_app.core.protobuf import declare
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
# KServe's ModelMetadataResponse has this map. Triton's lacks it, so its clients skip it.
_WithProperties = declare(
    Metadata={"properties": (6, "Entry[]")}, Entry={"key": (1, "string"), "value": (2, "string")}
)["Metadata"]


def server_metadata(plane: DataPlane) -> dict[str, Any]:
    return {"name": plane.settings.id, "version": __version__, "extensions": list(_EXTENSIONS)}


async def model_metadata(plane: DataPlane, name: str, version: str) -> dict[str, Any]:
    model = await plane.describe(name, version)
    fields: dict[str, Any] = {
        "name": model.name,
        "versions": [model.version] if version else list(plane.versions(name)),
        "platform": model.config.platform or model.config.backend,
        "inputs": [tensor_metadata(spec) for spec in model.signature.inputs.values()],
        "outputs": [tensor_metadata(spec) for spec in model.signature.outputs.values()],
    }
    if commit := model.config.parameters.get(COMMIT_PARAMETER):
        fields["properties"] = {COMMIT_PARAMETER: commit.string_value}
    return fields


async def model_metadata_message(plane: DataPlane, name: str, version: str) -> Any:
    fields = await model_metadata(plane, name, version)
    entries = [{"key": key, "value": value} for key, value in fields.pop("properties", {}).items()]
    message = service_pb2.ModelMetadataResponse(**fields)
    message.MergeFromString(_WithProperties(properties=entries).SerializeToString())
    return message


def tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": list(spec.shape)}

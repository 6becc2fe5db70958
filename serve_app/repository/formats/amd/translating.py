"""Translating AMD Inference Server's config into Triton's."""

import math
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError

from serve_app.config.model_config import ConfigError, ConfigFile, ModelConfig, data_type_for
from serve_app.config.signature import fits
from serve_app.core.protobuf import declare
from serve_app.core.tensors import DTYPES
from serve_app.repository.formats.amd import chains
from serve_app.repository.formats.amd.parsing import Stage, Tensor, parse
from serve_app.storage.folder import Folder, require_versions

# Triton's platform for each of AMD's, and the suffix of the model's file.
_PLATFORMS = {
    "onnx_onnxv1": ("onnxruntime_onnx", ".onnx"),
    "pytorch_torchscript": ("pytorch_libtorch", ".pt"),
    "tensorflow_graphdef": ("tensorflow_graphdef", ".pb"),
}
_NOT_RUN = {
    "vitis_xmodel": "a Vitis AI model, compiled for an FPGA",
    "migraphx_mxr": "a compiled MIGraphX program",
    "amdinfer_cpp": "a C++ library for AMD's server",
    "rocal_json": "a rocAL pipeline",
}
_TORCH_IMAGE = [3, 224, 224]  # What AMD's server gives TorchScript, whatever the config says.
Shapes: TypeAlias = dict[str, list[int]]

_OnnxModel = declare(
    Model={"graph": (7, "Graph")},
    Graph={"initializer": (5, "Weights[]"), "input": (11, "Value[]"), "output": (12, "Value[]")},
    Weights={"name": (8, "string")},
    Value={"name": (1, "string"), "type": (2, "Type")},
    Type={"tensor_type": (1, "Tensor")},
    Tensor={"shape": (2, "Shape")},
    Shape={"dim": (1, "Size[]")},
    Size={"dim_value": (1, "int64")},
)["Model"]


def translate(folder: Folder, file: ConfigFile) -> tuple[ModelConfig, list[str]]:
    """Triton's config for an AMD model, chain or stage, and the warnings about it."""
    stages, unread = parse(file)
    warnings = [f"{key} has no effect in Manta" for key in unread]
    try:
        for stage in stages:
            if (platform := stage.platform) not in _PLATFORMS:
                what = _NOT_RUN.get(platform, "unknown")
                message = f"platform {platform!r} is {what}; Manta runs {', '.join(_PLATFORMS)}"
                raise ConfigError(message, f'"{platform}"')
        if isinstance(folder, chains.StageFolder):
            warnings = []  # Warnings about the whole file go to the chain.
            config = _config(folder, folder.find_stage(stages), warnings)
            config.name = folder.name
        elif len(stages) > 1:
            config = chains.ensemble(folder, stages, [_config(folder, each, []) for each in stages])
        else:
            config = _config(folder, stages[0], warnings)
    except ConfigError as error:
        raise file.locate(error) from None
    return config, [f"{file.path}: {warning}" for warning in warnings]


def _config(folder: Folder, stage: Stage, warnings: list[str]) -> ModelConfig:
    platform, suffix = _PLATFORMS[stage.platform]
    config = ModelConfig(name=stage.name, platform=platform)
    version = _version(folder, warnings)
    config.version_policy.specific.versions.append(version)
    config.default_model_filename = _model_file(folder, version, stage, suffix)
    inputs: Shapes = {}
    outputs: Shapes = {}
    if stage.platform == "onnx_onnxv1":
        inputs, outputs = _onnx_shapes(folder.read(f"{version}/{config.default_model_filename}"))
    elif stage.platform == "pytorch_torchscript":
        images = [each.name for each in stage.inputs if sorted(each.shape) == _TORCH_IMAGE]
        inputs = {name: [1, *_TORCH_IMAGE] for name in images}
    sides = [("input", stage.inputs, inputs), ("output", stage.outputs, outputs)]
    for kind, tensors, shapes in sides:
        unlisted = [name for name in shapes if name not in {each.name for each in tensors}]
        for tensor in tensors:
            name = tensor.name
            if name not in shapes and unlisted:
                name = unlisted.pop(0)
                served = f"is served as {name!r}, as the model has it"
                warnings.append(f"{kind} {tensor.name!r} {served}")
            datatype = _datatype(kind, tensor)
            # A string's shape is its greatest length.
            dims = [1] if datatype == "BYTES" else tensor.shape or [1]
            entries = getattr(config, kind)
            entry = entries.add(name=name, data_type=data_type_for(datatype), dims=dims)
            entry.reshape.shape.extend(_model_shape(dims, shapes.get(name, [])))
    return config


def _version(folder: Folder, warnings: list[str]) -> int:
    """The one version to serve: 1 if it exists, since AMD's server defaults to it, or the last."""
    present = require_versions(folder, folder.children())
    version = 1 if 1 in present else present[-1]
    if len(present) > 1:
        warnings.append(f"of versions {present} only {version} is served; others need config.pbtxt")
    return version


def _model_file(folder: Folder, version: int, stage: Stage, suffix: str) -> str:
    files = sorted(name for name in folder.children(str(version)) if not name.endswith("/"))
    place = folder.path(str(version))
    if stage.id:
        if stage.id not in files:
            raise ConfigError(f"id {stage.id!r} is not a file in {place}", f'"{stage.id}"')
        return stage.id
    files = [name for name in files if not name.startswith(".")]
    files = [name for name in files if name.endswith(suffix)] or files
    if len(files) != 1:
        hint = f", but has {files}; choose one with `id`" if files else ""
        raise ConfigError(f"{place} must hold one {suffix} file{hint}")
    return files[0]


def _datatype(kind: str, tensor: Tensor) -> str:
    if (datatype := tensor.datatype.upper()) not in DTYPES:
        cause = f"has datatype {tensor.datatype!r}; there are {', '.join(DTYPES)}"
        raise ConfigError(f"{kind} {tensor.name!r} {cause}", f'"{tensor.name}"', "datatype")
    return datatype


def _model_shape(dims: list[int], wanted: list[int]) -> list[int]:
    """The shape in which the model takes one sample from a client: its values, as a batch."""
    batch = [1, *dims]
    if not wanted or fits(batch, wanted):
        return batch
    if fits(dims, wanted):
        return dims
    reshaped = [abs(wanted[0]), *wanted[1:]]
    is_fixed = min(*reshaped, *dims) > 0
    return reshaped if is_fixed and math.prod(reshaped) == math.prod(dims) else batch


def _onnx_shapes(data: bytes) -> tuple[Shapes, Shapes]:
    """The shapes of an ONNX file's inputs and of its outputs, by name, read without a runtime.

    AMD's server goes by the graph, so configs that disagree with their graph are in use.
    """
    try:
        graph = _OnnxModel.FromString(data).graph
    except DecodeError:
        return {}, {}  # The model's load will say what is wrong.
    weights = {each.name for each in graph.initializer}
    inputs = {each.name: _shape(each) for each in graph.input if each.name not in weights}
    return inputs, {each.name: _shape(each) for each in graph.output}


def _shape(value: Any) -> list[int]:
    return [size.dim_value or -1 for size in value.type.tensor_type.shape.dim]

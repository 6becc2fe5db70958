"""One of AMD's configs as Triton's."""

import math
from typing import NamedTuple

from serve_app.config.model_config import ConfigError, ConfigFile, ModelConfig, data_type_for
from serve_app.config.signature import fits
from serve_app.core.errors import LoadError
from serve_app.core.tensors import DTYPES
from serve_app.repository.formats.amd import chains
from serve_app.repository.formats.amd.onnx_shapes import Shapes, read_shapes
from serve_app.repository.formats.amd.parsing import Stage, Tensor, parse
from serve_app.storage.folder import VERSION, Folder


class _Platform(NamedTuple):
    platform: str
    suffix: str


_PLATFORMS = {
    "onnx_onnxv1": _Platform("onnxruntime_onnx", ".onnx"),
    "pytorch_torchscript": _Platform("pytorch_libtorch", ".pt"),
    "tensorflow_graphdef": _Platform("tensorflow_graphdef", ".pb"),
}
_NOT_RUN = {
    "vitis_xmodel": "a Vitis AI model, compiled for an FPGA",
    "migraphx_mxr": "a compiled MIGraphX program",
    "amdinfer_cpp": "a C++ library for AMD's server",
    "rocal_json": "a rocAL pipeline",
}
_TORCH_IMAGE = [3, 224, 224]  # What AMD's server gives TorchScript, whatever the config says.


def translate(folder: Folder, file: ConfigFile) -> tuple[ModelConfig, list[str]]:
    """With its warnings."""
    stages, unread = parse(file)
    warnings = [f"{key} has no effect in Manta" for key in unread]
    try:
        for stage in stages:
            _check_platform(stage.platform)
        if isinstance(folder, chains.StageFolder):
            warnings = []  # The chain has those of the whole file.
            config = _config(folder, folder.among(stages), warnings)
            config.name = folder.name
        elif len(stages) > 1:
            config = chains.ensemble(folder, stages, [_config(folder, each, []) for each in stages])
        else:
            config = _config(folder, stages[0], warnings)
    except ConfigError as error:
        raise file.locate(error) from None
    return config, [f"{file.path}: {warning}" for warning in warnings]


def _check_platform(platform: str) -> None:
    if platform not in _PLATFORMS:
        what = _NOT_RUN.get(platform, "unknown")
        message = f"platform {platform!r} is {what}; Manta runs {', '.join(_PLATFORMS)}"
        raise ConfigError(message, f'"{platform}"')


def _config(folder: Folder, stage: Stage, warnings: list[str]) -> ModelConfig:
    config = ModelConfig(name=stage.name, platform=_PLATFORMS[stage.platform].platform)
    version = _version(folder, warnings)
    config.version_policy.specific.versions.append(version)
    config.default_model_filename = name = _model_file(folder, version, stage)
    inputs: Shapes = {}
    outputs: Shapes = {}
    if stage.platform == "onnx_onnxv1":
        inputs, outputs = read_shapes(folder.read(f"{version}/{name}"))
    elif stage.platform == "pytorch_torchscript":
        inputs = {each.name: [1, *_TORCH_IMAGE] for each in stage.inputs if _is_image(each)}
    for kind, tensors, shapes in (
        ("input", stage.inputs, inputs),
        ("output", stage.outputs, outputs),
    ):
        unlisted = [name for name in shapes if name not in {each.name for each in tensors}]
        for tensor in tensors:
            name = tensor.name
            if name not in shapes and unlisted:
                name = unlisted.pop(0)
                warnings.append(
                    f"{kind} {tensor.name!r} is served as {name!r}, as the model has it"
                )
            datatype = _datatype(kind, tensor)
            # A string's shape is its greatest length.
            dims = [1] if datatype == "BYTES" else tensor.shape or [1]
            entry = getattr(config, kind).add(
                name=name, data_type=data_type_for(datatype), dims=dims
            )
            entry.reshape.shape.extend(_model_shape(dims, shapes.get(name, [])))
    return config


def _is_image(tensor: Tensor) -> bool:
    return sorted(tensor.shape) == _TORCH_IMAGE


def _version(folder: Folder, warnings: list[str]) -> int:
    """There a request without a version goes to version 1, and here to the highest one loaded."""
    present = sorted(int(child[:-1]) for child in folder.children() if VERSION.fullmatch(child))
    if not present:
        cause = "has no version: put the model's file in a folder named 1"
        raise LoadError(f"{folder.location} {cause}")
    version = 1 if 1 in present else present[-1]
    if len(present) > 1:
        warnings.append(f"of versions {present} only {version} is served; others need config.pbtxt")
    return version


def _model_file(folder: Folder, version: int, stage: Stage) -> str:
    files = sorted(name for name in folder.children(str(version)) if not name.endswith("/"))
    place = folder.path(str(version))
    if stage.id:
        if stage.id not in files:
            raise ConfigError(f"id {stage.id!r} is not a file in {place}", f'"{stage.id}"')
        return stage.id
    suffix, files = _PLATFORMS[stage.platform].suffix, [name for name in files if name[0] != "."]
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
    """Clients send one sample, and the model takes a batch: the same values, in its own shape."""
    batch = [1, *dims]
    if not wanted or fits(batch, wanted):
        return batch
    if fits(dims, wanted):
        return dims
    own = [abs(wanted[0]), *wanted[1:]]
    return own if min(*own, *dims) > 0 and math.prod(own) == math.prod(dims) else batch

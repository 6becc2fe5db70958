"""Which inputs take images, and in what sizes."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from serve_app.config.model_config import ModelConfig, datatype_of, runs_on, says_yes

PARAMETER = "DECODE_IMAGES"
ANY_SIZE = (0, sys.maxsize)
_BACKENDS = ("openvino", "onnxruntime")


class InputBounds(NamedTuple):
    """The sizes and layouts that an input accepts, beyond what a config's dims can say."""

    bounds: tuple[tuple[int, int], ...]
    """The least and the greatest size of each dimension."""
    may_be_nhwc: bool = True

    @classmethod
    def of(cls, dims: Sequence[int]) -> "InputBounds":
        return cls(tuple(ANY_SIZE if size == -1 else (size, size) for size in dims))

    def takes(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.bounds) and all(
            least <= size <= most for size, (least, most) in zip(shape, self.bounds, strict=True)
        )


def decodes_images(config: ModelConfig) -> bool:
    value = config.parameters[PARAMETER].string_value if PARAMETER in config.parameters else ""
    return says_yes(value) and runs_on(config) in _BACKENDS


def image_inputs(config: ModelConfig) -> set[str]:
    if not decodes_images(config):
        return set()
    four_dims = [it for it in config.input if len(it.dims) == 4 and not it.HasField("reshape")]
    return {it.name for it in four_dims if datatype_of(it) not in ("BYTES", "BOOL")}

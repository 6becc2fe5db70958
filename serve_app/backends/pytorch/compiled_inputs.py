"""The inputs that an AOTInductor package was compiled for.

Its code trusts them, and reads past a tensor that is too small. Its own checks, which are off by
default, refuse a size of 1 in any dynamic dimension, and so a batch of one. But they are the only
record of the shapes, so the bounds are read from their source, which the package holds.
"""

import re
import sys
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

_DTYPE = re.compile(r'aoti_torch_dtype_(\w+)\(\);[^"]*"input_handles\[(\d+)\]: unmatched dtype')
_AXIS = re.compile(r'"input_handles\[(\d+)\]: ([a-z ]+) at (\d+), "\s*<< "expected[^"\d]*(\d+)')


@dataclass
class CompiledInput:
    dtype: str
    """The dtype's name in `torch`."""
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """The least and the most, for each dimension."""

    def mismatch(self, shape: tuple[int, ...]) -> str:
        """Why it cannot take a shape, or "" if it can. The protocol's [1] stands for a scalar."""
        sizes = self.sizes or [(1, 1)]
        if len(shape) != len(sizes):
            return f"has shape {list(shape)}, but was compiled for {len(self.sizes)} dimensions"
        for axis, (size, (least, most)) in enumerate(zip(shape, sizes, strict=True)):
            if not least <= size <= most:
                bound = f"at least {least}" if size < least else f"at most {most}"
                wanted = least if least == most else bound
                return f"has shape {list(shape)}, but dimension {axis} was compiled for {wanted}"
        return ""


def read_inputs(file: Path, model: str) -> dict[int, CompiledInput]:
    """The compiled inputs by position. Empty if the package lacks the source."""
    with zipfile.ZipFile(file) as archive:
        ours = [name for name in archive.namelist() if f"data/aotinductor/{model}/" in name]
        texts = [archive.read(name) for name in ours if name.endswith(".cpp")]
    source = "".join(text.decode(errors="replace") for text in texts)
    inputs = {int(at): CompiledInput(dtype) for dtype, at in _DTYPE.findall(source)}
    for at, check, axis, number in _AXIS.findall(source):
        if int(at) not in inputs:
            continue
        sizes = inputs[int(at)].sizes
        axis, size = int(axis), int(number)
        sizes += [(0, sys.maxsize)] * (axis + 1 - len(sizes))
        least, most = sizes[axis]
        if check == "unmatched dim value":
            sizes[axis] = (size, size)
        elif check == "dim value is too small":
            sizes[axis] = (1 if size == 2 else size, most)
        elif check == "dim value is too large":
            sizes[axis] = (least, size)
    return inputs

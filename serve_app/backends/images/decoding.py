"""Decoding image files to one NHWC tensor, with OpenCV's pixels: BGR, and not scaled."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from serve_app.backends.base import Backend
from serve_app.config.image_inputs import ANY_SIZE, PARAMETER, InputBounds, image_inputs
from serve_app.config.model_config import ConfigError
from serve_app.config.signature import Signature
from serve_app.core.errors import RequestError
from serve_app.core.messages import Response, failure
from serve_app.core.tensors import Array, DType, read
from serve_app.scheduling.job import Job, OpenStream

MAX_DECODED_BYTES = 256 * 2**20
"""The limit on one input's images, both as decoded and as the model gets them."""
BYTES_PER_PIXEL = 4  # Pillow's, for any colour image.


class ImageExecutor:
    """Decodes a request's images on the model's instance, so that no event loop is held up."""

    def __init__(self, backend: Backend) -> None:
        config = backend.context.config
        if config.max_batch_size:  # The queue would need the sizes of images not yet decoded.
            raise ConfigError(f"parameter {PARAMETER} needs max_batch_size 0", f'"{PARAMETER}"')
        specs = Signature(config).inputs
        known = backend.input_bounds
        self._backend = backend
        self.is_ready = backend.is_ready
        self._inputs = {
            name: (known.get(name) or InputBounds.of(specs[name].dims), specs[name].dtype)
            for name in image_inputs(config)
        }

    def execute(self, batch: list[Job], open_stream: OpenStream) -> Sequence[Response | None]:
        (job,) = batch  # A model that decodes images does not batch.
        inputs = job.request.inputs
        try:
            for name, (limits, dtype) in self._inputs.items():
                if name in inputs and inputs[name].dtype.hasobject:
                    inputs[name] = decode(name, read(inputs[name]).tolist(), limits, dtype)
        except RequestError as error:
            return [failure(str(error), error.code)]
        return self._backend.execute(batch, open_stream)


def decode(name: str, files: Sequence[bytes], limits: InputBounds, dtype: DType) -> Array:
    """Decode an input's files. Sizes are checked from each header, before memory is spent."""
    if not limits.may_be_nhwc:
        hint = "for an NCHW model, set the layout NHWC:NCHW"
        raise RequestError(f"input {name!r} takes no images, since its layout is not NHWC; {hint}")
    batch: Array = np.empty(0, dtype)
    room = MAX_DECODED_BYTES
    for index, file in enumerate(files):
        try:
            image = _open(file)
            room -= image.width * image.height * BYTES_PER_PIXEL
            if room < 0:
                raise _too_large()
            mode = _mode(image)
            shape = (image.height, image.width, Image.getmodebands(mode))
            if not index:
                batch = _allocate(len(files), shape, limits, dtype)
            _check(shape, batch.shape[1:], limits)
            pixels = _resize(_pixels(image, mode), batch.shape[1], batch.shape[2])
            batch[index] = _cast(pixels, dtype)
        except RequestError as error:
            raise RequestError(f"image {index} of input {name!r} {error}") from None
    return batch


def _too_large() -> RequestError:
    return RequestError(f"takes the decoded size over the limit of {MAX_DECODED_BYTES} bytes")


def _open(file: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file), formats=("JPEG", "PNG"))
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception:  # A decoder may raise anything.
        raise RequestError("is neither a JPEG nor a PNG file") from None


def _mode(image: Image.Image) -> str:
    if image.mode in ("1", "L", "I;16"):
        return "L" if image.mode == "1" else image.mode
    return "RGBA" if image.has_transparency_data else "RGB"


def _allocate(count: int, first: tuple[int, ...], limits: InputBounds, dtype: DType) -> Array:
    """An empty batch, in the size nearest to the first image's that the model takes."""
    (least, most), *bounds = limits.bounds
    if not least <= count <= most:
        wanted = least if least == most else f"{least} to {most}"
        raise RequestError(f"is one of {count}, but the model takes {wanted} at a time")
    shape = [min(max(size, low), high) for size, (low, high) in zip(first, bounds, strict=True)]
    if count * math.prod(shape) * dtype.itemsize > MAX_DECODED_BYTES:
        raise _too_large()
    return np.empty((count, *shape), dtype)


def _check(shape: tuple[int, ...], wanted: tuple[int, ...], limits: InputBounds) -> None:
    if shape[2] != wanted[2]:
        hint = "; for an NCHW model, set the layout NHWC:NCHW" if wanted[2] > 4 else ""
        channels = f"{shape[2]} channels" if shape[2] > 1 else f"{shape[2]} channel"
        raise RequestError(f"has {channels}, but the input's last dimension is {wanted[2]}{hint}")
    if any(limits.bounds[axis + 1] == ANY_SIZE and shape[axis] != wanted[axis] for axis in (0, 1)):
        raise RequestError("differs in size from the first, and the model has none to resize it to")


def _pixels(image: Image.Image, mode: str) -> Array:
    try:
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except Exception as error:  # A decoder may raise anything.
        raise RequestError(f"cannot be decoded: {error}") from None


def _resize(pixels: Array, height: int, width: int) -> Array:
    """Resize bilinearly and reorder to BGR. Pillow's resize would also blur what it shrinks."""
    if pixels.shape[:2] != (height, width):
        rows, columns = _neighbours(pixels.shape[0], height), _neighbours(pixels.shape[1], width)
        resized = np.zeros((height, width, pixels.shape[2]), np.float32)
        for y, down in rows:
            for x, across in columns:
                resized += pixels[np.ix_(y, x)] * np.outer(down, across)[..., None]
        pixels = resized
    channels = pixels.shape[2]
    return pixels[..., [2, 1, 0, 3][:channels]] if channels > 1 else pixels


def _neighbours(old: int, new: int) -> list[tuple[Array, Array]]:
    """For each new position, the old ones on either side, with their weights."""
    places = np.clip((np.arange(new) + 0.5) * (old / new) - 0.5, 0, old - 1)
    before = places.astype(np.intp)
    share = (places - before).astype(np.float32)
    return [(before, 1 - share), (np.minimum(before + 1, old - 1), share)]


def _cast(pixels: Array, dtype: DType) -> Array:
    """Clamp pixels to the range of an integer dtype, so that they saturate and do not wrap."""
    if dtype.kind not in "iu" or np.can_cast(pixels.dtype, dtype):
        return pixels
    return np.minimum(np.rint(pixels, dtype=np.float32), np.iinfo(dtype).max)

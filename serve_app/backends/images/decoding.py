"""From files to one NHWC tensor, with the pixels that OpenCV gives: BGR, and not scaled."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from serve_app.config.image_inputs import ANY_SIZE, InputBounds
from serve_app.core.errors import RequestError
from serve_app.core.tensors import Array, DType

MAX_DECODED_BYTES = 256 * 2**20
"""For the images of one input, both as they are decoded and as the model gets them."""
_BYTES_PER_PIXEL = 4  # Pillow's, for any colour image.


def decode(name: str, files: Sequence[bytes], form: InputBounds, dtype: DType) -> Array:
    """Sizes are checked from a file's header, before any memory is spent on it."""
    if not form.may_be_nhwc:
        raise RequestError(
            f"input {name!r} takes no images, since its layout is not NHWC; "
            "for an NCHW model, set the layout NHWC:NCHW"
        )
    batch: Array = np.empty(0, dtype)
    room = MAX_DECODED_BYTES
    for index, file in enumerate(files):
        try:
            image = _open(file)
            room -= image.width * image.height * _BYTES_PER_PIXEL
            if room < 0:
                raise _too_large()
            mode = _mode(image)
            own = (image.height, image.width, Image.getmodebands(mode))
            if not index:
                batch = _allocate(len(files), own, form, dtype)
            _check(own, batch.shape[1:], form)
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


def _allocate(count: int, first: tuple[int, ...], form: InputBounds, dtype: DType) -> Array:
    """The size that the model takes which is nearest to the first image's."""
    (least, most), *bounds = form.bounds
    if not least <= count <= most:
        wanted = least if least == most else f"{least} to {most}"
        raise RequestError(f"is one of {count}, but the model takes {wanted} at a time")
    shape = [min(max(size, low), high) for size, (low, high) in zip(first, bounds, strict=True)]
    if count * math.prod(shape) * dtype.itemsize > MAX_DECODED_BYTES:
        raise _too_large()
    return np.empty((count, *shape), dtype)


def _check(own: tuple[int, ...], wanted: tuple[int, ...], form: InputBounds) -> None:
    if own[2] != wanted[2]:
        hint = "; for an NCHW model, set the layout NHWC:NCHW" * (wanted[2] > 4)
        channels = f"{own[2]} channel{'s' * (own[2] > 1)}"
        raise RequestError(f"has {channels}, but the input's last dimension is {wanted[2]}{hint}")
    if any(form.bounds[axis + 1] == ANY_SIZE and own[axis] != wanted[axis] for axis in (0, 1)):
        raise RequestError("differs in size from the first, and the model has none to resize it to")


def _pixels(image: Image.Image, mode: str) -> Array:
    try:
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except Exception as error:  # A decoder may raise anything.
        raise RequestError(f"cannot be decoded: {error}") from None


def _resize(pixels: Array, height: int, width: int) -> Array:
    """Bilinear, between the four nearest pixels. Pillow's would also blur what it shrinks."""
    if pixels.shape[:2] != (height, width):
        rows, columns = _neighbours(pixels.shape[0], height), _neighbours(pixels.shape[1], width)
        resized = np.zeros((height, width, pixels.shape[2]), np.float32)
        for y, down in rows:
            for x, across in columns:
                resized += pixels[np.ix_(y, x)] * np.outer(down, across)[..., None]
        pixels = resized
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.shape[2] > 1 else pixels


def _neighbours(old: int, new: int) -> list[tuple[Array, Array]]:
    """For each new position, the old ones on either side, with their weights."""
    places = np.clip((np.arange(new) + 0.5) * (old / new) - 0.5, 0, old - 1)
    before = places.astype(np.intp)
    share = (places - before).astype(np.float32)
    return [(before, 1 - share), (np.minimum(before + 1, old - 1), share)]


def _cast(pixels: Array, dtype: DType) -> Array:
    """An integer saturates, and does not wrap."""
    if dtype.kind not in "iu" or np.can_cast(pixels.dtype, dtype):
        return pixels
    return np.minimum(np.rint(pixels, dtype=np.float32), np.iinfo(dtype).max)

"""Image files for a model's own preprocessor, which takes Pillow's images."""

import base64
import contextlib
import io
from collections.abc import Sequence

from PIL import Image, ImageOps

from serve_app.backends.images.decoding import BYTES_PER_PIXEL, MAX_DECODED_BYTES
from serve_app.core.errors import RequestError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def open_images(name: str, files: Sequence[bytes]) -> list[Image.Image]:
    """Upright RGB images from files, each as it is or in base64, which JSON can carry."""
    images, room = [], MAX_DECODED_BYTES
    for index, file in enumerate(files):
        with contextlib.suppress(ValueError):
            text = file.partition(b",")[2] if file.startswith(b"data:") else file
            file = base64.b64decode(b"".join(text.split()), validate=True)
        try:
            image = Image.open(io.BytesIO(file), formats=_FORMATS)
            room -= image.width * image.height * BYTES_PER_PIXEL
            if room < 0:
                raise Image.DecompressionBombError
            images.append(ImageOps.exif_transpose(image).convert("RGB"))
        except Image.DecompressionBombError:
            cause = f"takes the decoded size over the limit of {MAX_DECODED_BYTES} bytes"
            raise RequestError(f"image {index} of input {name!r} {cause}") from None
        except Exception:  # A decoder may raise anything.
            cause = f"is no whole file of {', '.join(_FORMATS)}, nor one in base64"
            raise RequestError(f"image {index} of input {name!r} {cause}") from None
    return images

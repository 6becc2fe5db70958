"""Keeps sentence-transformers from taking a text for the URL or the path of an image or a sound.

It has no setting for that, and would fetch or open whatever a client named.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from sentence_transformers.base import modality

_is_on = contextvars.ContextVar("only_text", default=False)
"""A Python model in the same process still gets the library as it is."""


@contextlib.contextmanager
def only_text() -> Iterator[None]:
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def _guarded(is_media: Callable[[str], bool]) -> Callable[[str], bool]:
    return lambda text: not _is_on.get() and is_media(text)


for _name in ("is_image_url_or_path", "is_video_url_or_path", "is_audio_url_or_path"):
    setattr(modality, _name, _guarded(getattr(modality, _name)))

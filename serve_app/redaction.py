"""Messages for clients, without the server's paths."""

import functools
import os
import re

_NAME = r"""[^\s/'"`,:;()\[\]<>]+"""
_NAME_IN_QUOTES = r"""[^\n/'"]+"""


@functools.cache
def _paths() -> re.Pattern[str]:
    """Those below one of this machine's top folders. Routes and URLs are not."""
    top = f"/(?:{'|'.join(map(re.escape, os.listdir('/')))})"
    quoted = rf"""(?<=['"]){top}(?:/+({_NAME_IN_QUOTES})){{1,64}}+(?=/?['"])"""
    return re.compile(rf"{quoted}|(?<![\w.~-])(?<!:/){top}(?:/+({_NAME}))+")


def without_paths(text: str) -> str:
    """Each keeps only its last name."""
    return _paths().sub(r".../\1\2", text)

"""Messages for clients, without the server's paths."""

import functools
import os
import re

_NAME = r"""[^\s/'"`,:;()\[\]<>]+"""


@functools.cache
def _paths() -> re.Pattern[str]:
    """Those below one of this machine's top folders. Routes and URLs are not."""
    tops = "|".join(map(re.escape, os.listdir("/")))
    return re.compile(rf"(?:(?<![\w:/.~>-])|(?<=file://))/(?:{tops})(?:/({_NAME}))+")


def without_paths(text: str) -> str:
    """Each keeps only its last name."""
    return _paths().sub(r".../\1", text)

"""What `manta serve` shows of the lines that Ray forwards from other processes."""

import io
import threading
from typing import TextIO

from deployments.manager.applications import name_prefix
from deployments.ray_compat import split_forwarded


class Output(io.TextIOBase):
    """Shows this server's lines under their model's name, and Ray's own only if `verbose`."""

    def __init__(self, stream: TextIO, server: str, verbose: bool) -> None:
        self._stream = stream
        self._server = server
        self._verbose = verbose
        self._partial = threading.local()

    def write(self, text: str) -> int:
        *lines, self._partial.text = (getattr(self._partial, "text", "") + text).split("\n")
        shown = "".join(map(self._shown, lines))
        try:
            self._stream.write(shown)
            self._stream.flush()
        except OSError:  # A closed terminal must not get in the way of stopping.
            pass
        return len(text)

    def _shown(self, line: str) -> str:
        forwarded = split_forwarded(line)
        if forwarded is None:
            return line + "\n"
        app, deployment, text = forwarded
        if app == self._server or app.startswith(name_prefix(self._server)):
            return f"[{deployment}] {text}\n"
        return line + "\n" if self._verbose and not app else ""

    def fileno(self) -> int:
        return self._stream.fileno()

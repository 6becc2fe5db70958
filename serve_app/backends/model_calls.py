"""What a model may ask of the server. `routing/model_calls.py` implements and describes it."""

import asyncio
import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from serve_app.core.messages import Request, Respond
from serve_app.telemetry.recorder import Recorder

executing: contextvars.ContextVar[Sequence[Request]] = contextvars.ContextVar("batch", default=())
"""The batch that the calling code works on. The threads that a model starts do not inherit it."""


class ModelCalls(Protocol):
    loop: asyncio.AbstractEventLoop
    running: Callable[[], list[Request]] | None
    recorder: Recorder
    shares_process: bool

    def submit(
        self, name: str, version: str, request: Request, respond: Respond, stream: bool
    ) -> None: ...

    def is_ready(self, name: str, version: str) -> bool: ...

    def load(self, name: str, parameters: Mapping[str, object]) -> None: ...

    def unload(self, name: str, dependents: bool) -> None: ...

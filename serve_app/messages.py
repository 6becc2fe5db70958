"""Requests, responses, and the one interface that they pass through."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from serve_app.errors import Code, RequestError
from serve_app.tensors import Tensor

Parameters: TypeAlias = dict[str, bool | int | float | str]

SEQUENCE_START = 1
SEQUENCE_END = 2


@dataclass(slots=True, eq=False)
class Request:
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...] = ()
    """The outputs to return. Empty means all, until the model's signature fills it in."""
    id: str = ""
    parameters: Parameters = field(default_factory=dict)
    input_parameters: dict[str, Parameters] | None = None
    correlation_id: int | str = 0
    flags: int = 0
    priority: int = 0
    timeout_us: int = 0

    cancelled: bool = False
    holder: "Holder | None" = None
    """Whatever has the request now, if it can give it up."""

    def cancel(self) -> None:
        """Say that nobody waits for the answer. The request still gets its response."""
        if not self.cancelled:
            self.cancelled = True
            if self.holder is not None:
                self.holder.cancel(self)


@dataclass(slots=True)
class Response:
    outputs: dict[str, Tensor] = field(default_factory=dict)
    error: RequestError | None = None
    parameters: Parameters | None = None


def failure(message: str, code: Code) -> Response:
    return Response(error=RequestError(message, code))


Respond: TypeAlias = Callable[[Response], None]


class Servable(Protocol):
    """Takes requests for one model version: a scheduler, a link, or a wrapper around either.

    `submit` is called on the event loop and neither blocks nor raises. It calls `respond` on that
    loop, exactly once, possibly before it returns. Callbacks stand where coroutines might because
    a task per request would be a large part of what a small request costs.
    """

    @property
    def ready(self) -> bool: ...

    def submit(self, request: Request, respond: Respond) -> None: ...


class Holder(Protocol):
    def cancel(self, request: Request) -> None:
        """Give the request up if that is still possible. It may have been answered already."""

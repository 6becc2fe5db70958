"""Keeping a sequence where it began, when a reload or a split has several places for it."""

from collections.abc import Callable, Sequence
from functools import partial

from serve_app.core.errors import Code
from serve_app.core.messages import (
    ONLY_IF_OPEN,
    SEQUENCE_START,
    Request,
    Respond,
    Response,
    Servable,
    Wrapper,
    failure,
)
from serve_app.core.tensors import Tensor


class SequenceRouter(Wrapper):
    """Offers a request to one place after another, until one has its sequence.

    So no caller needs to know where a sequence started, and all its requests take the same way,
    which keeps their order. The last place takes the request in any case.
    """

    def __init__(self, places: Sequence[Servable], home: Callable[[Request], int]) -> None:
        """`home` gives the index of the place where the request's sequence would start now."""
        self._places = places
        self._inner = places[0]
        self._home = home

    def submit(self, request: Request, respond: Respond) -> None:
        places = self._places
        if not request.correlation_id:
            places = [places[self._home(request)]]
        elif request.flags & SEQUENCE_START:
            places = places[: self._home(request) + 1]
        self._offer(places, request, respond)

    def _offer(self, places: Sequence[Servable], request: Request, respond: Respond) -> None:
        place, *rest = places
        if rest:
            as_it_came = (dict(request.inputs), request.outputs, request.flags)
            respond = partial(self._answered, rest, request, as_it_came, respond)
            request.flags |= ONLY_IF_OPEN
        place.submit(request, respond)

    def _answered(
        self,
        rest: Sequence[Servable],
        request: Request,
        as_it_came: tuple[dict[str, Tensor], tuple[str, ...], int],
        respond: Respond,
        response: Response,
    ) -> None:
        if response.error is not None and response.error.code == Code.NOT_OPEN_HERE:
            request.inputs, request.outputs, request.flags = as_it_came
            if (death := str(response.error)) and not request.flags & SEQUENCE_START:
                respond = partial(_blaming_death, death, respond)
            self._offer(rest, request, respond)
        else:
            respond(response)


def _blaming_death(death: str, respond: Respond, response: Response) -> None:
    """If the other places refuse a sequence's request unrun, the one that died had the sequence."""
    error = response.error
    if error is not None and error.code == Code.INVALID_ARG and response.timing is None:
        response = failure(death, Code.UNAVAILABLE)
    respond(response)

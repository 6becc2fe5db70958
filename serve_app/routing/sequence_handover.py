"""A sequence model after a reload, while sequences are still open on what it replaced."""

from collections.abc import Sequence
from functools import partial

from serve_app.core import messages
from serve_app.core.errors import Code
from serve_app.core.messages import ONLY_IF_OPEN, SEQUENCE_START, Request, Respond, Response


class SequenceHandover(messages.Wrapper):
    """Offers a request to each loaded version, newest first, until one has its sequence.

    So no caller needs to know where a sequence started, and all its requests take the same way,
    which keeps their order.
    """

    def __init__(
        self, loaded_versions: Sequence[messages.Servable], starts_sequences: bool
    ) -> None:
        self._loaded_versions = loaded_versions
        self._inner = loaded_versions[0]
        self._starts_at = 0 if starts_sequences else 1

    def submit(self, request: Request, respond: Respond) -> None:
        self._ask(0, request.flags & ONLY_IF_OPEN, request, respond)

    def _ask(self, index: int, only_if_open: int, request: Request, respond: Respond) -> None:
        """`only_if_open` is the flag as the request came, which a split of traffic may have set."""
        starts_here = request.flags & SEQUENCE_START and index == self._starts_at
        if starts_here or not request.correlation_id or index == len(self._loaded_versions) - 1:
            request.flags = request.flags & ~ONLY_IF_OPEN | only_if_open
        else:
            request.flags |= ONLY_IF_OPEN
            respond = partial(self._answered, index, only_if_open, request, respond)
        self._loaded_versions[index].submit(request, respond)

    def _answered(
        self, index: int, only_if_open: int, request: Request, respond: Respond, response: Response
    ) -> None:
        if response.error is not None and response.error.code == Code.NOT_OPEN_HERE:
            self._ask(index + 1, only_if_open, request, respond)
        else:
            respond(response)

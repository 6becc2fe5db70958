"""`preserve_ordering`: responses leave in the order in which their requests came."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from serve_app.messages import Request, Respond, Response, Servable


@dataclass(slots=True)
class _Turn:
    respond: Respond
    response: Response | None = None


class InOrder:
    """Wraps the whole model, so that the order holds across its instances and replicas."""

    def __init__(self, inner: Servable) -> None:
        self._inner = inner
        self._turns: deque[_Turn] = deque()

    @property
    def ready(self) -> bool:
        return self._inner.ready

    def submit(self, request: Request, respond: Respond) -> None:
        turn = _Turn(respond)
        self._turns.append(turn)
        self._inner.submit(request, partial(self._answered, turn))

    def _answered(self, turn: _Turn, response: Response) -> None:
        if response.error is None:
            turn.response = response
        else:  # A refusal must not wait for the queue that caused it.
            self._turns.remove(turn)
            turn.respond(response)
        while self._turns and (due := self._turns[0].response) is not None:
            self._turns.popleft().respond(due)

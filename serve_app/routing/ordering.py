"""`preserve_ordering`: responses leave in the order in which their requests came."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from serve_app.core.messages import Request, Respond, Response, Servable, Wrapper


@dataclass(slots=True, eq=False)
class _Turn:
    respond: Respond
    responses: deque[Response] = field(default_factory=deque)


class ResponseOrder:
    """Passes responses on in the order in which their requests took a turn."""

    def __init__(self, errors_wait: bool) -> None:
        self._errors_wait = errors_wait
        self._turns: deque[_Turn] = deque()

    def take(self, respond: Respond) -> Respond:
        self._turns.append(_Turn(respond))
        return partial(self._answered, self._turns[-1])

    def _answered(self, turn: _Turn, response: Response) -> None:
        if response.error and response.final and not turn.responses and not self._errors_wait:
            self._turns.remove(turn)
            turn.respond(response)
        else:
            turn.responses.append(response)
        while self._turns and (first := self._turns[0]).responses:
            due = first.responses.popleft()
            if due.final:
                self._turns.popleft()
            first.respond(due)


class InOrder(Wrapper):
    """Wraps the whole model, so that the order holds across its instances and replicas."""

    def __init__(self, inner: Servable) -> None:
        self._inner = inner
        # A refusal must not wait for the full queue.
        self._turns = ResponseOrder(errors_wait=False)

    def submit(self, request: Request, respond: Respond) -> None:
        self._inner.submit(request, self._turns.take(respond))

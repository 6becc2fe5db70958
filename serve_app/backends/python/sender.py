"""Response senders, through which a model answers a request in its own time."""

import threading
from collections.abc import Callable

from serve_app.backends.python import arguments
from serve_app.backends.python.exceptions import TritonModelException
from serve_app.backends.python.model_traits import ModelTraits
from serve_app.backends.python.response import InferenceResponse
from serve_app.core.errors import Code
from serve_app.core.log import logger
from serve_app.core.messages import Request, Response, failure
from serve_app.scheduling.job import Send

RESPONSE_COMPLETE_FINAL = 1


class InferenceResponseSender:
    def __init__(
        self, request: Request, traits: ModelTraits, open_stream: Callable[[], Send]
    ) -> None:
        self._request = request
        self._decoupled = traits.decoupled
        self._note_unsent = traits.note_unsent
        self._open_stream = open_stream
        self._lock = threading.Lock()
        self._closed = self._answered = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Send a response, the final flag, or both. It waits while the client is far behind."""
        response = arguments.optional("response", response, InferenceResponse)
        final = bool(arguments.integer("flags", flags, 0, 32) & RESPONSE_COMPLETE_FINAL)
        exported = response._export(self._request, self._note_unsent) if response else Response()
        with self._lock:
            self._check(response is not None, final)
            already_complete = self._answered and not self._decoupled
            self._closed = final
            self._answered = True
            if already_complete:
                return
            send = self._open_stream()
        exported.final = final or not self._decoupled
        send(exported)

    def _check(self, has_response: bool, final: bool) -> None:
        if self._closed:
            cause = "the final response has been sent"
        elif not has_response and not final:
            cause = "it needs a response, the final flag, or both"
        elif not self._decoupled and has_response == self._answered:
            cause = "a model that is not decoupled sends exactly one response"
        else:
            return
        raise TritonModelException(f"cannot send: {cause}")

    def is_cancelled(self) -> bool:
        return self._request.cancelled

    def _close(self) -> bool:
        """Close the sender so that the server can respond instead. Returns whether one is owed."""
        with self._lock:
            owed = not self._closed and (self._decoupled or not self._answered)
            self._closed = True
            return owed

    def __del__(self) -> None:
        """End a request that the model forgot, so that its client is not left waiting."""
        if self._close():
            if not self._request.cancelled:
                logger.warning("the model dropped a request without sending its final response")
            lost = failure("the model gave the request no response", Code.INTERNAL)
            self._open_stream()(Response() if self._decoupled else lost)


class RecordingSender:
    """The sender of a request that was made by hand, as in a unit test."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.responses: list[InferenceResponse] = []
        self.finished = threading.Event()

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.finished.is_set():
            raise TritonModelException("cannot send: the final response has been sent")
        if response is not None:
            self.responses.append(response)
        if flags & RESPONSE_COMPLETE_FINAL:
            self.finished.set()

    def is_cancelled(self) -> bool:
        return self._request.cancelled

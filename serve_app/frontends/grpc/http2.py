"""HTTP/2 without I/O, by libnghttp2. No other module knows which binding of it is in use."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import ngh2
from ngh2 import Setting, events

from serve_app.protocol.grpc_framing import Header

NO_ERROR, CANCEL, ENHANCE_YOUR_CALM = 0x0, 0x8, 0xB

_MAX_STREAMS = 20_000
_STREAM_WINDOW_BYTES = 8 * 2**20
_CONNECTION_WINDOW_BYTES = 2**30  # The streams' windows and the port's limit are what bounds input.
_LIMITS = ngh2.Configuration(
    # A burst, and a rate a second. Each missed deadline is a reset, so these allow for overload.
    stream_reset_rate_limit=(_MAX_STREAMS, 1_000),
    max_inbound_header_list_size=128 * 1024,
)


class ProtocolError(Exception):
    """The client broke a rule or a limit, and the connection cannot go on."""


class EventHandler(Protocol):
    def stream_opened(self, stream: int, headers: Sequence[Header], ended: bool) -> None: ...

    def stream_data(self, stream: int, data: bytes, ended: bool) -> None: ...

    def stream_closed(self, stream: int) -> None:
        """Both sides have ended the stream, or either has reset it."""

    def ping_received(self) -> None: ...

    def ping_answered(self, payload: bytes) -> None: ...

    def settings_received(self) -> None: ...

    def session_ended(self) -> None:
        """Nothing more will be sent or read."""


class Http2Session:
    """The server's end of a connection. What is sent to a stream that has closed is dropped."""

    def __init__(self, max_header_bytes: int) -> None:
        session = self._session = ngh2.Connection(ngh2.Role.SERVER, _LIMITS)
        session.initiate_connection(
            {
                Setting.MAX_CONCURRENT_STREAMS: _MAX_STREAMS,
                Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
                Setting.MAX_HEADER_LIST_SIZE: max_header_bytes,
            }
        )
        session.set_local_window_size(_CONNECTION_WINDOW_BYTES)

    def receive(self, data: memoryview) -> None:
        try:
            self._session.receive_data(data)
        except (ngh2.NGH2Error, ValueError) as error:
            raise ProtocolError(str(error)) from None

    @property
    def has_output(self) -> bool:
        return self._session.want_write

    def bytes_to_send(self) -> bytes:
        try:
            return self._session.data_to_send()
        except ngh2.NGH2Error as error:
            raise ProtocolError(str(error)) from None

    def report_events(self, handler: EventHandler) -> None:
        """Tell the handler what has happened in `receive` and `bytes_to_send`."""
        event: Any
        for event in self._session.events():
            kind = type(event)
            if kind is events.DataReceived:
                handler.stream_data(event.stream_id, event.data, event.end_stream)
            elif kind is events.RequestReceived:
                handler.stream_opened(event.stream_id, event.headers, event.end_stream)
            elif kind is events.StreamClosed:
                handler.stream_closed(event.stream_id)
            elif kind is events.TrailersReceived:
                handler.stream_data(event.stream_id, b"", True)
            elif kind is events.PingReceived:
                handler.ping_received()
            elif kind is events.PingAcknowledged:
                handler.ping_answered(event.opaque_data)
            elif kind is events.SettingsReceived:
                handler.settings_received()
            elif kind is events.ConnectionClosed:
                handler.session_ended()

    def send(
        self,
        stream: int,
        headers: Sequence[Header] | None,
        data: bytes,
        trailers: Sequence[Header] | None,
    ) -> None:
        """Queue the next parts of a response. Trailers end it."""
        session = self._session
        try:
            if headers is not None:
                session.send_response(stream, headers)
            session.send_data(stream, data)
            if trailers is not None:
                session.send_trailers(stream, trailers)
        except ngh2.NGH2Error:  # The event that tells of the stream's end is yet to be reported.
            pass

    def send_headers_only(self, stream: int, headers: Sequence[Header]) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self._session.send_response(stream, headers, end_stream=True)

    def queued_bytes(self, stream: int | None = None) -> int:
        """The data of one stream, or of all, that `bytes_to_send` has yet to give."""
        return self._session.queued_body_size(stream)

    def set_window(self, stream: int, is_open: bool) -> None:
        """With a closed window, the client sends only what it has been allowed already."""
        size = _STREAM_WINDOW_BYTES if is_open else 0
        with contextlib.suppress(ngh2.NGH2Error):
            self._session.set_local_window_size(size, stream_id=stream)

    def reset(self, stream: int, code: int) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self._session.reset_stream(stream, code)

    def ping(self, payload: bytes) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self._session.ping(payload)

    def announce_goaway(self) -> None:
        """The first GOAWAY: open no more streams. Those that are on their way are still taken."""
        with contextlib.suppress(ngh2.NGH2Error):
            self._session.send_shutdown_notice()

    def goaway(self, code: int = NO_ERROR, reason: bytes = b"") -> None:
        """The last GOAWAY, which names the last stream that was taken."""
        with contextlib.suppress(ngh2.NGH2Error):
            self._session.send_goaway(code, debug_data=reason)

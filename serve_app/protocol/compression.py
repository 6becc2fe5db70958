"""gzip and deflate for HTTP bodies and gRPC messages."""

import zlib
from collections.abc import Iterable

from serve_app.core.errors import RequestError
from serve_app.core.tensors import Buffer

CODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
INLINE_BYTES = 16 * 1024
"""From this size on, compression gets a thread and frees the event loop."""
_FASTEST = 1  # Tensors gain little from higher levels, which take several times as long.


class TooLargeError(RequestError):
    pass


def decompress(coding: bytes, body: Buffer, limit: int) -> bytes:
    stream = zlib.decompressobj(CODINGS[coding])
    try:
        data = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise RequestError(f"the body is not valid {coding.decode()} data: {error}") from None
    if len(data) > limit:
        cause = f"the body exceeds the limit of {limit} bytes (http_max_input_size)"
        raise TooLargeError(f"decompressed, {cause}")
    if not stream.eof or stream.unused_data:
        raise RequestError(f"the body is not exactly one whole {coding.decode()} stream")
    return data


def compress(coding: bytes, parts: Iterable[Buffer]) -> list[Buffer]:
    stream = zlib.compressobj(_FASTEST, wbits=CODINGS[coding])
    return [*map(stream.compress, parts), stream.flush()]


def choose(accept_encoding: bytes) -> bytes | None:
    """The coding that an Accept-Encoding header likes best, if that is one of ours."""
    best, best_weight = None, 0.0
    for offer in accept_encoding.lower().replace(b" ", b"").split(b","):
        coding, _, quality = offer.partition(b";q=")
        try:
            weight = float(quality or 1)
        except ValueError:
            continue
        if weight > best_weight and (coding in CODINGS or coding == b"identity"):
            best, best_weight = coding, weight
    return best if best in CODINGS else None

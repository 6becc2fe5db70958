"""The parsers of what clients send."""

import asyncio
import contextlib
import functools
import gzip
import io
import zlib
from urllib.parse import unquote

import numpy as np
from google.protobuf.message import DecodeError
from PIL import Image

from serve_app.backends.images import decoding
from serve_app.config.image_inputs import InputBounds
from serve_app.config.signature import Signature
from serve_app.core.errors import RequestError
from serve_app.core.tensors import DTYPES, from_buffer, to_buffer
from serve_app.frontends import amd
from serve_app.links.wire import Frame, decode_frame, read_request
from serve_app.protocol import (
    compression,
    generate,
    grpc_framing,
    grpc_infer,
    grpc_wire,
    http_infer,
)
from serve_app.protocol.grpc_infer import InferRequest
from serve_app.storage.shared_memory.registry import RegionRegistry
from tests.fuzz.target import Target
from tests.support.http2 import framed, recorded_calls
from tests.support.in_memory import Port, config_of, cut, send_to_grpc_connection
from tests.support.properties import exactly
from tests.support.repository import tensor

EVERY_TYPE = config_of("".join(tensor("input", t, t, [-1, -1], "optional: true") for t in DTYPES))
"""An input for each datatype, under that name."""
_SIGNATURE = Signature(EVERY_TYPE)
_LONE = [Signature(config_of(tensor("input", "X", t, [-1, 2]))) for t in ("FP16", "BYTES")]


def _pass_on(request):
    """What a codec lets in must reach a replica as it is."""
    frame = Frame()
    frame.add_request(0, request, standby=False)
    _, (message,) = decode_frame(frame.encode(0))
    assert exactly(read_request(message, frame.attachments).inputs) == exactly(request.inputs)


def http_json(data):
    with contextlib.suppress(RequestError):
        lone = _LONE[len(data) % 2]
        translated, _ = amd.translate_json(lone, data)
        _pass_on(http_infer.decode(lone, translated, None, RegionRegistry())[0])
    _pass_on(http_infer.decode(_SIGNATURE, data, None, RegionRegistry())[0])


def http_binary(data):
    """A line break stands where the JSON ends. With no JSON, it is a raw request."""
    text, _, binary = data.partition(b"\n")
    signature = _SIGNATURE if text else _LONE[0]
    _pass_on(http_infer.decode(signature, text + binary, b"%d" % len(text), RegionRegistry())[0])


def http_generate(data):
    _pass_on(generate.decode(_SIGNATURE, data))


def http_stream(data):
    async def compare():
        port = Port()
        whole = port.send([data])
        assert port.send([data]) == whole, "a known head changed the meaning"
        for step in (1, 2 + len(data) % 61):
            assert port.send(cut(data, range(0, len(data), step)), slow=step > 1) == whole

    asyncio.run(compare())


def grpc(data):
    message, raw = grpc_infer.parse_request(data)
    with contextlib.suppress(RequestError):
        again = grpc_infer.parse_request(data)[0]
        lone = _LONE[len(data) % 2]
        amd.translate_message(lone, again)
        _pass_on(grpc_infer.decode(lone, again, (), RegionRegistry())[0])
    _pass_on(grpc_infer.decode(_SIGNATURE, message, raw, RegionRegistry())[0])


def grpc_fields(data):
    def parsed(data, raw=None):
        try:
            message = InferRequest.FromString(data)
        except DecodeError:
            return None
        if raw is not None:
            assert not message.raw_input_contents
            message.raw_input_contents.extend(map(bytes, raw))
        return message.SerializeToString(deterministic=True)

    assert parsed(*grpc_wire.without_raw_inputs(data)) == parsed(data)


def grpc_messages(data):
    """However the bytes are cut, they give the same messages, and all are accounted for."""

    def read(step):
        reader, messages = grpc_framing.MessageReader(100_000), []
        for start in range(0, len(data), step):
            if reader.feed(data[start : start + step]):
                messages += [(each[0], bytes(each[1])) for each in iter(reader.next_message, None)]
        assert reader.held_bytes + sum(5 + len(each) for _, each in messages) == len(data)
        return messages

    assert read(len(data) + 1) == read(1 + len(data) % 61)


def grpc_headers(data):
    detail = grpc_framing.trailers(grpc_framing.Status.INTERNAL, data.decode("latin-1"))[1][1]
    assert detail == detail.strip() and data.decode("latin-1").startswith(unquote(detail))
    assert grpc_framing.timeout_s(data) >= 0


def http2_stream(data):
    asyncio.run(send_to_grpc_connection(data, step=1 + len(data) % 97))


def compressed(data):
    compression.choose(data)
    coding = b"gzip" if data.startswith(b"\x1f") else b"deflate"
    assert len(compression.decompress(coding, data, 1000)) <= 1000


def tensor_bytes(data):
    """Three bytes choose the datatype and the shape."""
    kind, *shape = data[:3].ljust(3, b"\0")
    dtype = list(DTYPES.values())[kind % len(DTYPES)]
    assert to_buffer(from_buffer("X", dtype, shape, data[3:])) == data[3:]


def image(data):
    channels = InputBounds(((1, 1), (4, 4), (4, 4), (1, 4)))
    dtype = DTYPES["INT8" if len(data) % 2 else "FP32"]
    assert decoding.decode("X", [data], channels, dtype).shape[:3] == (1, 4, 4)


def _picture(mode, format):
    file = io.BytesIO()
    Image.fromarray(np.arange(15, dtype=np.uint8).reshape(3, 5)).convert(mode).save(file, format)
    return file.getvalue()


def _message(datatype, raw=(), **contents):
    given = {"name": datatype, "datatype": datatype, "shape": [1, 2], "contents": contents}
    return InferRequest(
        model_name="m",
        inputs=[given | {"parameters": {"a": {"double_param": 1}}}],
        outputs=[{"name": "Y", "parameters": {"classification": {"int64_param": 1}}}],
        parameters={"priority": {"uint64_param": 1}},
        raw_input_contents=raw,
    ).SerializeToString(deterministic=True)


def _body(datatype, rest):
    return (
        b'{"id":"a","inputs":[{"name":"%b","datatype":"%b","shape":[1,2],%b}],'
        b'"outputs":[{"name":"Y","parameters":{"classification":2,"binary_data":true}}],'
        b'"parameters":{"sequence_id":"s","sequence_end":true,"timeout":5,"own":1.5}}'
    ) % (datatype, datatype, rest)


_VALUES = {
    b"BOOL": b"[true,false]",
    b"INT8": b"[[-128],[127]]",
    b"UINT64": b"[0,18446744073709551615]",
    b"FP16": b"[NaN,65504]",
    b"BF16": b"[-Infinity,3e38]",
    b"BYTES": rb'["\ud83d\ude00","\u00e9"]',
}
_STRINGS = b"\1\0\0\0a\0\0\0\0"
_MESSAGES = [
    _message("BYTES", [_STRINGS]),
    _message("FP32", [bytes(8)]),
    _message("INT8", int_contents=[-128, 127]),
    _message("BF16", fp32_contents=[float("nan"), 3e38]),
    _message("BYTES", bytes_contents=[b"a", b""]),
]
STREAMS = [
    b"GET /a HTTP/1.1\r\nHost: h\r\n\r\n",
    b"POST /a HTTP/1.1\r\nContent-Length: 4\r\n\r\nabcd",
    b"POST /a HTTP/1.1\r\nContent-Length: 4\r\n\r\n\r\n\r\n",
    b"\r\nPOST /b HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\na",
    b"POST /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;x\r\na\r\n0\r\nT: t\r\n\r\n",
    b"POST /d HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\na",
    b"POST /e HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\na",
    b"POST /f HTTP/1.1\r\nConnection: close\r\nContent-Length: 1\r\n\r\na",
]

_target = functools.partial(Target, refusal=RequestError)
TARGETS = {
    "json": _target(http_json, samples=[_body(t, b'"data":' + v) for t, v in _VALUES.items()]),
    "binary": _target(
        http_binary,
        samples=[
            _body(b"BYTES", b'"parameters":{"binary_data_size":9}') + b"\n" + _STRINGS,
            _body(b"INT16", b'"parameters":{"binary_data_size":4,"a":1}') + b"\nabcd",
            b"\nabcd",
        ],
    ),
    "generate": _target(
        http_generate,
        samples=[b'{"id":"a","%b":%b,"parameters":{"INT32":1}}' % pair for pair in _VALUES.items()],
    ),
    "http": Target(http_stream, (), [*STREAMS, b"".join(STREAMS)]),
    "grpc": _target(grpc, samples=_MESSAGES),
    "grpc_wire": Target(grpc_fields, (), _MESSAGES),
    "grpc_framing": Target(
        grpc_messages,
        grpc_framing.CallError,
        [framed(b"a", 1) + framed(b""), framed(bytes(70_000))],
    ),
    "grpc_headers": Target(grpc_headers, grpc_framing.CallError, [b"1S", b"99999999u"]),
    "http2": Target(http2_stream, (), [recorded_calls()]),
    "compression": _target(
        compressed, samples=[gzip.compress(bytes(1000), mtime=0), zlib.compress(b"abc")]
    ),
    "tensor": _target(tensor_bytes, samples=[b"\x0c\1\2" + _STRINGS, b"\2\2\1abcd"]),
    "image": _target(
        image,
        samples=[_picture(mode, "PNG") for mode in ("1", "P", "LA", "RGBA", "I;16")]
        + [_picture(mode, "JPEG") for mode in ("L", "RGB", "CMYK")],
    ),
}

"""JSON as Triton speaks it: with NaN and Infinity.

msgspec is several times faster than RapidJSON but has neither, so the rare text that needs them
takes the slower way. So does one with a byte order mark, or a C string's closing NUL.
"""

from collections.abc import Collection
from typing import Any, Generic, TypeVar

import msgspec
import rapidjson

from serve_app.core import offload
from serve_app.core.errors import RequestError
from serve_app.core.parameters import refuse_wrong_case
from serve_app.core.tensors import Buffer
from serve_app.protocol import large_json

T = TypeVar("T")

_MAX_CONTAINERS = 2_000_000

Raw = msgspec.Raw
encode = msgspec.json.Encoder(enc_hook=lambda long_array: Raw(long_array.text)).encode


def encode_floats(values: list[float]) -> Raw:
    text = encode(values)
    return Raw(rapidjson.dumps(values).encode() if b"n" in text else text)


def _check_containers(text: Buffer) -> None:
    """Each takes three bytes to send, and over twenty times that once it is parsed."""
    pieces = (bytes(text[start : start + 2**20]) for start in range(0, len(text), 2**20))
    if sum(piece.count(b"[") + piece.count(b"{") for piece in pieces) > _MAX_CONTAINERS:
        raise RequestError(
            f"the request's JSON has more than {_MAX_CONTAINERS} arrays and objects; "
            "send the data flat, or as binary"
        )


class Decoder(Generic[T]):
    def __init__(self, shape: type[T], whole: Collection[str] = ()) -> None:
        """`whole` has the keys of the typed lists in `shape`. Others may hold a `LongArray`."""
        self._whole = whole
        self._shape = shape
        self._decode = msgspec.json.Decoder(shape).decode
        self._type = msgspec.inspect.type_info(shape)

    def decode(self, text: Buffer) -> T:
        try:
            if len(text) > offload.LARGE_BYTES:
                offload.leave_loop()
                _check_containers(text)
                return self._convert(large_json.parse(text, self._whole))
            try:
                return self._decode(text)
            except msgspec.ValidationError as error:
                if "unknown field" not in str(error):
                    raise
                return self._convert(_load_leniently(text))
            except msgspec.DecodeError:
                return self._convert(_load_leniently(text))
        except msgspec.ValidationError as error:
            raise RequestError(f"the request's JSON is not as expected: {error}") from None
        except RecursionError:
            raise RequestError("the request's JSON is nested too deeply") from None
        except ValueError as error:
            raise RequestError(f"the request is not valid JSON: {error}") from None

    def _convert(self, value: Any) -> T:
        _drop_unknown_keys(value, self._type)
        return msgspec.convert(value, self._shape)


def _load_leniently(text: Buffer) -> Any:
    return rapidjson.loads(str(text, "utf-8-sig").rstrip("\0"))


def _drop_unknown_keys(value: Any, kind: msgspec.inspect.Type) -> None:
    """As in Triton, an unknown key is ignored. One that is wrong only in its case is refused.

    For that a struct needs `forbid_unknown_fields`, which sends such a request this way.
    """
    if isinstance(kind, msgspec.inspect.UnionType):
        for each in kind.types:
            _drop_unknown_keys(value, each)
    elif isinstance(kind, msgspec.inspect.ListType) and type(value) is list:
        for item in value if isinstance(kind.item_type, msgspec.inspect.StructType) else ():
            _drop_unknown_keys(item, kind.item_type)
    elif isinstance(kind, msgspec.inspect.StructType) and type(value) is dict:
        fields = {field.name: field.type for field in kind.fields}
        for key in list(value):
            if key in fields:
                _drop_unknown_keys(value[key], fields[key])
            else:
                refuse_wrong_case("key", key, fields)
                del value[key]

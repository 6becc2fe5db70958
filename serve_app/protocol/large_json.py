"""Parses large JSON in chunks, so that no call holds the GIL for long.

A container is cut at its commas into runs of whole items, which the ordinary parser reads. An item
that is longer than a chunk is entered, and cut in the same way.
"""

import codecs
import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import msgspec
import numpy as np
import rapidjson

from serve_app.core import offload
from serve_app.core.errors import RequestError
from serve_app.core.long_array import LongArray
from serve_app.core.tensors import Buffer

_MAX_DEPTH = 64  # Of containers that are entered. Each level scans its first chunk again.
# Unlike a LongArray's items, an object's members are kept as Python objects, many times the size of
# their text. So its runs are short, which makes a LongArray of all but short arrays, and limited.
_KEPT_RUN_BYTES = 4096
_MAX_KEPT_VALUES = 1_000_000
_MAX_NUMBER_BYTES = 64 * 1024
_UNCLOSED = {
    b"{}": "Missing a comma or '}' after an object member.",
    b"[]": "Missing a comma or ']' after an array element.",
}
_SPACE = re.compile(rb"[ \t\r\n]*")
_NULS = re.compile(rb"\0*")
_LITERAL = re.compile(rb"[\w.+-]*")
# Whole escapes only, and both halves of a surrogate pair.
_CHARACTERS = re.compile(rb'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB]).{4}|\\u.{4}\\u.{4})*', re.DOTALL)
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


def parse(text: Buffer, whole: Collection[str]) -> Any:
    """The value of a JSON text. A long array is a `LongArray`, unless its key is in `whole`."""
    return _Parser(memoryview(text), whole).document()


def _run_length(window: bytes) -> int:
    """How many bytes at the start of a window are whole items of the container that it is in."""
    if not any(mark in window for mark in b'"[]{}'):
        return max(window.rfind(b","), 0)
    codes = np.frombuffer(window.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    outside_strings = ~np.logical_xor.accumulate(codes == ord('"'))
    depth = np.cumsum(_DEPTH_CHANGE.take(codes) * outside_strings, dtype=np.int32)
    if depth.min() < 0:
        return int(np.argmax(depth < 0))
    commas = np.flatnonzero((codes == ord(",")) & outside_strings & (depth == 0))
    return int(commas[-1]) if len(commas) else 0


def _load(text: memoryview, start: int, end: int, brackets: bytes) -> Any:
    """Parse a part of the text, put between two brackets or quotes."""
    part = b"".join([brackets[:1], text[start:end], brackets[1:]])
    try:
        return msgspec.json.decode(part)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        shift = start - len(brackets[:1])
    try:
        return rapidjson.loads(part.decode())
    except rapidjson.JSONDecodeError as error:
        cause = re.sub(r"(?<=offset )\d+", lambda found: str(int(found[0]) + shift), str(error))
        raise ValueError(cause) from None


class _Parser:
    def __init__(self, text: memoryview, whole: Collection[str]) -> None:
        self._text = text[3:] if bytes(text[:3]) == codecs.BOM_UTF8 else text
        self._whole = whole
        self._at = 0
        self._members = 0
        self._kept_values = 0

    def document(self) -> Any:
        value = self._value("", 0)
        self._skip(_SPACE)
        self._skip(_NULS)
        if self._at < len(self._text):
            raise self._error("The document root must not be followed by other values.")
        return value

    def _value(self, key: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise RecursionError
        if self._take(b"{"):
            return self._object(depth + 1)
        if self._take(b"["):
            return self._array(key in self._whole, depth + 1)
        if self._take(b'"'):
            return self._string()
        start = self._at
        if not self._match(_LITERAL, start + _MAX_NUMBER_BYTES):
            raise self._error("Invalid value.")
        return _load(self._text, start, self._at, b"")

    def _object(self, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for read in self._runs(b"{}", kept=True):
            if read is not None:
                run = read()
            else:
                if not self._take(b'"'):
                    raise self._error("Missing a name for object member.")
                key = self._string()
                if not self._take(b":"):
                    raise self._error("Missing a colon after a name of object member.")
                run = {key: self._value(key, depth)}
            self._count(len(run))
            members |= run
        return members

    def _array(self, whole: bool, depth: int) -> list[Any]:
        start, count = self._at, 0
        items: list[Any] = []
        readers = []
        for read in self._runs(b"[]", kept=whole):
            read = read or [self._value("", depth)].copy
            run = read()  # Even what nobody will use has to be valid.
            count += len(run)
            readers.append(read)
            if whole:
                self._count(len(run))
                items += run
        if whole or not count:
            return items
        return [LongArray(self._text[start : self._at - 1], count, readers)]

    def _runs(self, brackets: bytes, kept: bool) -> Iterator[Callable[[], Any] | None]:
        """A reader for each run of a container's items, or None where the caller must read one."""
        size = min(offload.CHUNK_BYTES, _KEPT_RUN_BYTES) if kept else offload.CHUNK_BYTES
        if self._take(brackets[1:]):
            return
        while True:
            self._skip(_SPACE)
            start = self._at
            window = bytes(self._text[start : start + size])
            self._at += _run_length(window)
            if kept:
                self._keep(window.count(b",", 0, self._at - start))
            if self._at > start:
                yield functools.partial(_load, self._text, start, self._at, brackets)
            else:
                yield None
            if self._take(brackets[1:]):
                return
            if not self._take(b","):
                raise self._error(_UNCLOSED[brackets])

    def _string(self) -> str:
        parts = []
        while bytes(self._text[self._at : self._at + 1]) != b'"':
            start = self._at
            end = start + offload.CHUNK_BYTES
            for _ in range(3):  # Back to the first byte of a UTF-8 character.
                if end < len(self._text) and self._text[end] & 0xC0 == 0x80:
                    end -= 1
            if not self._match(_CHARACTERS, end):
                if start < len(self._text):
                    raise self._error("Invalid escape character in string.")
                raise self._error("Missing a closing quotation mark in string.")
            parts.append(_load(self._text, start, self._at, b'""'))
        self._at += 1
        return "".join(parts)

    def _take(self, mark: bytes) -> bool:
        """Move past the next character other than white space, if it is this one."""
        self._skip(_SPACE)
        found = bytes(self._text[self._at : self._at + 1]) == mark
        self._at += found
        return found

    def _skip(self, pattern: re.Pattern[bytes]) -> None:
        while self._match(pattern, self._at + offload.CHUNK_BYTES):
            pass

    def _match(self, pattern: re.Pattern[bytes], end: int) -> bool:
        """Move past what a pattern matches before `end`. Gives whether that is anything."""
        offload.stop_if_abandoned()
        start = self._at
        if found := pattern.match(self._text, start, end):
            self._at = found.end()
        return self._at > start

    def _count(self, members: int) -> None:
        self._members += members
        if self._members > offload.MAX_MEMBERS:
            raise RequestError(
                f"the request has more than {offload.MAX_MEMBERS} parameters and other fields"
            )

    def _keep(self, values: int) -> None:
        self._kept_values += values
        if self._kept_values > _MAX_KEPT_VALUES:
            raise RequestError(
                f"the request's JSON has more than {_MAX_KEPT_VALUES} values outside of long arrays"
            )

    def _error(self, cause: str) -> ValueError:
        """An error in RapidJSON's words, as a small text would get."""
        return ValueError(f"Parse error at offset {self._at}: {cause}")

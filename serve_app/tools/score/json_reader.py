"""Reading JSON Lines. Each value stays its own JSON text, so that no other row can change it."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from serve_app.tools.score.columns import Inputs, folded
from serve_app.tools.score.files import PROBLEM, FileError, Location, Part, Source, in_parts
from serve_app.tools.score.json_types import Field
from serve_app.tools.score.numerals import Notation

_Object = dict[str, msgspec.Raw]
_decode = msgspec.json.Decoder(_Object).decode


def read(location: Location, inputs: Inputs, encoding: str, target: str) -> Source:
    """The file is read twice: first for its keys and, if the `target` is Parquet, their types."""
    fields: dict[str, Field] = {}
    rows, first_problem = 0, None
    for lines in _lines(location, encoding, inputs.part_rows):
        objects, problems = _parse(lines)
        rows += len(lines)
        first_problem = first_problem or next(filter(None, problems), None)
        for key in {key: None for each in objects for key in each}:
            field = fields.setdefault(key, Field())
            if target == "parquet":
                field.add(_cells(objects, key))
    if not rows:
        raise FileError("it is empty")
    if first_problem and not fields:
        raise FileError(f"it must have one JSON object on each line; {first_problem}")
    keys = list(fields)
    positions = inputs.find(keys)
    read_keys = {keys[at] for at in positions.values()}
    others = [key for key in keys if key not in read_keys]
    spellings = {
        name: [keys[at], *(key for key in others if folded(key) == folded(name))]
        for name, at in positions.items()
    }
    types = [field.type if target == "parquet" else pa.string() for field in fields.values()]
    schema = pa.schema(zip(keys, types, strict=True))

    def part(lines: list[str]) -> Part:
        objects, problems = _parse(lines)
        columns = {name: _cells(objects, *each) for name, each in spellings.items()}
        columns[PROBLEM] = problems
        given = pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})
        if target == "json":
            kept = ["{}" if bad else line for line, bad in zip(lines, problems, strict=True)]
            return Part(pa.table({}), given, pa.array(kept, pa.string()))
        if target == "parquet":
            arrays = [field.array(_cells(objects, key)) for key, field in fields.items()]
        else:
            arrays = [pa.array(map(_as_text, _cells(objects, key)), pa.string()) for key in keys]
        return Part(pa.Table.from_arrays(arrays, schema=schema), given)

    parts = map(part, _lines(location, encoding, inputs.part_rows))
    return Source(schema, parts, Notation(is_json=True), {}, rows)


def _lines(location: Location, encoding: str, most: int) -> Iterator[list[str]]:
    with location.open_text(encoding, "surrogateescape") as file:
        lines = (line.removeprefix("\ufeff").strip() for line in file)
        yield from in_parts(filter(None, lines), most, len)


def _parse(lines: list[str]) -> tuple[list[_Object], list[str | None]]:
    """Each line's object, which is empty if the line has a problem, and that problem."""
    try:
        objects = list(map(_decode, lines))
        # Of a key that is there twice, msgspec keeps one. Then some quotes are gone.
        if msgspec.json.encode(objects).count(b'"') == "".join(lines).count('"'):
            return objects, [None] * len(lines)
    except (ValueError, RecursionError):
        pass
    parsed = list(map(_parse_line, lines))
    return [each for each, _ in parsed], [problem for _, problem in parsed]


def _parse_line(line: str) -> tuple[_Object, str | None]:
    """Python's parser is slower, but it shows repeated keys and takes NaN, which Python writes."""
    try:
        line.encode()
        value = _PYTHONS.decode(line)
        if not isinstance(value, dict):
            raise ValueError("it is no object")
        return {key: msgspec.Raw(msgspec.json.encode(x)) for key, x in value.items()}, None
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8; see --encoding" if isinstance(error, UnicodeError) else error
        text = line.encode(errors="surrogateescape").decode(errors="backslashreplace")
        return {}, f"a line is not valid JSON ({cause}): {text}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is repeated")
    "".join(value).encode()  # A key may be half a surrogate pair.
    return value


_PYTHONS = json.JSONDecoder(
    parse_float=msgspec.Raw,
    parse_int=msgspec.Raw,
    parse_constant=msgspec.Raw,
    object_pairs_hook=_without_repeats,
)


def _cells(objects: list[_Object], key: str, *others: str) -> list[str | None]:
    """The JSON text under the first of these keys that each object has."""
    absent = _cells(objects, *others) if others else [None] * len(objects)
    pairs = zip(objects, absent, strict=True)
    return [str(each[key], "utf-8") if key in each else other for each, other in pairs]


def _as_text(cell: str | None) -> str | None:
    if cell is None or cell == "null":
        return None
    return msgspec.json.decode(cell, type=str) if cell.startswith('"') else cell

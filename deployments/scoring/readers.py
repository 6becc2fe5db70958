"""Parquet, CSV and JSON Lines as Arrow tables of one schema, a part at a time and in order.

A line that is no row becomes one of nulls, with its cause in the column `PROBLEM`.
"""

import io
import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import csv, fs, json, parquet

PROBLEM = "\0problem"
_ROWS = 1024
_BLOCK_BYTES = 2**22
"""Also the longest row of a CSV file."""
_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv"}
_FORMATS |= {".jsonl": "json", ".ndjson": "json", ".json": "json"}
_DELIMITERS = ",;\t|"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class FileError(Exception):
    """What is wrong with a whole file."""


class Location(NamedTuple):
    filesystem: Any
    path: str
    format: str

    @classmethod
    def of(cls, text: str) -> "Location":
        format = _FORMATS.get(os.path.splitext(text.partition("?")[0])[1].lower())
        if format is None:
            raise FileError("it must end in .parquet, .csv, .tsv or .jsonl")
        if "://" not in text:
            return cls(fs.LocalFileSystem(), os.path.realpath(text), format)
        filesystem, path = fs.FileSystem.from_uri(text)
        return cls(filesystem, path, format)

    def open(self) -> Any:
        return self.filesystem.open_input_file(self.path)


class Source(NamedTuple):
    schema: Any
    """Without `PROBLEM`."""
    tables: Iterator[Any]
    rows: int | None = None


def read(location: Location) -> Source:
    """Raises FileError, OSError or Arrow's errors, here or from the tables."""
    readers = {"parquet": _read_parquet, "csv": _read_csv, "json": _read_json_lines}
    source = readers[location.format](location)
    if twice := [name for name, count in Counter(source.schema.names).items() if count > 1]:
        raise FileError(f"several columns are named {twice[0]!r}")
    return source


def _whole(table: Any) -> Any:
    return pa.table(table).append_column(PROBLEM, pa.nulls(len(table), pa.string()))


def _problem(schema: Any, cause: str) -> Any:
    columns = [*(pa.nulls(1, field.type) for field in schema), pa.array([cause])]
    return pa.table(columns, names=[*schema.names, PROBLEM])


def _read_parquet(location: Location) -> Source:
    file = parquet.ParquetFile(location.open(), buffer_size=2**20, pre_buffer=False)
    groups = (file.metadata.row_group(n) for n in range(file.num_row_groups))
    widest = max((each.total_byte_size // max(1, each.num_rows) for each in groups), default=0)
    batches = file.iter_batches(max(1, min(_ROWS, 4 * _BLOCK_BYTES // max(1, widest))))
    return Source(file.schema_arrow, map(_whole, batches), file.metadata.num_rows)


def _read_csv(location: Location) -> Source:
    """Every cell is read as text, so that 007 stays as it is, and no cell can fail the file."""
    with location.open() as file:
        start = file.read(_BLOCK_BYTES)
    if b"\0" in start:
        raise FileError("it is not UTF-8 text; save it as CSV UTF-8")
    lines = start.removeprefix(_BYTE_ORDER_MARK).splitlines()
    # Excel reads a first line such as sep=; and some programs write one.
    skipped = int(bool(lines) and lines[0].lower().startswith(b"sep="))
    header = next(filter(None, lines[skipped:]), b"").decode(errors="replace")
    outside_quotes = "".join(header.split('"')[::2])
    delimiter = max(_DELIMITERS, key=outside_quotes.count)
    ragged: deque[Any] = deque()

    def set_aside(row: Any) -> str:
        ragged.append(row)
        return "skip"

    def opened(**conversion: Any) -> Any:
        ragged.clear()
        return csv.open_csv(
            location.open(),
            csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, skip_rows=skipped),
            csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(**conversion),
        )

    try:
        names = opened().schema.names
    except UnicodeDecodeError:
        raise FileError("it is not UTF-8 text; save it as CSV UTF-8") from None
    reader = opened(column_types=dict.fromkeys(names, pa.string()))
    # Spreadsheets save empty columns too.
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    tables = _with_ragged_rows(reader, ragged, 2 + skipped)
    schema = pa.schema([(name, pa.string()) for name in names])
    return Source(schema, (table.rename_columns([*names, PROBLEM]) for table in tables))


def _with_ragged_rows(reader: Any, ragged: deque[Any], number: int) -> Iterator[Any]:
    """Put each row with too few or too many cells back in its place. The first has `number`."""
    for batch in itertools.chain(reader, [pa.RecordBatch.from_pylist([], reader.schema)]):
        while len(batch) or (ragged and ragged[0].number == number):
            if ragged and ragged[0].number == number:
                row, count = ragged.popleft(), 1
                cause = f"it has {row.actual_columns} cells, not {row.expected_columns}"
                yield _problem(reader.schema, f"{cause}: {row.text}")
            else:
                count = min(len(batch), _ROWS, ragged[0].number - number if ragged else _ROWS)
                yield _whole(batch.slice(0, count))
                batch = batch.slice(count)
            number += count


def _read_json_lines(location: Location) -> Source:
    """The file is read twice: first for the type that most rows give each field."""
    votes: dict[str, Counter[Any]] = {}
    for part in _parse_json_lines(location, None):
        for field in () if isinstance(part, str) else part.schema:
            votes.setdefault(field.name, Counter())[_without_dates(field.type)] += len(part)
    schema = pa.schema([(name, _common_type(types)) for name, types in votes.items()])
    parts = _parse_json_lines(location, schema)
    return Source(schema, (_problem(schema, x) if isinstance(x, str) else _whole(x) for x in parts))


def _parse_json_lines(location: Location, schema: Any) -> Iterator[Any]:
    """Tables, and for each line that does not fit, the cause."""
    options = json.ParseOptions(schema, unexpected_field_behavior="error" if schema else "infer")

    def parse(lines: list[bytes]) -> Any:
        data = b"\n".join(lines)
        reading = json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        if not all(line.startswith(b"{") for line in lines):
            raise pa.ArrowInvalid("it is no JSON object")
        table = json.read_json(pa.BufferReader(data), reading, options)
        table.validate(full=True)
        return table

    with io.BufferedReader(location.open()) as file:
        if b"\0" in (start := file.peek(4)[:4]) or start.startswith(b"["):
            raise FileError("it must be UTF-8 text with one JSON object on each line")
        while block := file.readlines(_BLOCK_BYTES // 4):
            lines = (line.removeprefix(_BYTE_ORDER_MARK).strip() for line in block)
            yield from _halving(parse, list(filter(None, lines)))


def _halving(parse: Callable[[list[bytes]], Any], lines: list[bytes]) -> Iterator[Any]:
    parsed: list[Any] | None
    try:
        parsed = [parse(lines)] if lines else []
    except (pa.ArrowInvalid, UnicodeDecodeError) as error:
        parsed = [f"{error}: {lines[0].decode(errors='replace')}"] if len(lines) == 1 else None
    if parsed is None:
        half = len(lines) // 2
        yield from itertools.chain(_halving(parse, lines[:half]), _halving(parse, lines[half:]))
    else:
        yield from parsed


def _without_dates(kind: Any) -> Any:
    """Arrow takes a string for a date if it looks like one, and would write it otherwise."""
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_dates(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _common_type(votes: Counter[Any]) -> Any:
    common = pa.schema([("field", pa.null())])
    for kind, _ in votes.most_common():
        try:
            other = pa.schema([("field", kind)])
            common = pa.unify_schemas([common, other], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            continue  # The rows with this type get an error.
    return common.field(0).type

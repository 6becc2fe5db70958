"""Saving tables as Parquet, CSV or JSON Lines."""

import base64
import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import compute, csv, parquet

from deployments.scoring.readers import Location

_ROW_GROUP_BYTES = 32 * 2**20
_FORMULA = r"^[\s]*[=+\-@]|^[\t\r]"
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"

Write = Callable[[Any], object]


@contextlib.contextmanager
def writing(location: Location, schema: Any) -> Iterator[Write]:
    """The file gets its name only once it is whole, so a failed run harms no earlier one."""
    filesystem, partial = location.filesystem, f"{location.path}.{uuid.uuid4().hex[:8]}.partial"
    writers = {"parquet": _parquet, "csv": _csv, "json": _json_lines}
    file = filesystem.open_output_stream(partial)
    try:
        with file, writers[location.format](file, schema, location.path) as write:
            yield write
        filesystem.move(partial, location.path)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.delete_file(partial)
        raise


@contextlib.contextmanager
def _parquet(file: Any, schema: Any, path: str) -> Iterator[Write]:
    """Each write makes a row group, so small tables are gathered first."""
    held: list[Any] = []
    held_bytes = 0

    def write(table: Any) -> None:
        nonlocal held_bytes
        held.append(table)
        held_bytes += table.nbytes + 1000 * table.num_columns
        if held_bytes >= _ROW_GROUP_BYTES:
            writer.write_table(pa.concat_tables(held))
            held.clear()
            held_bytes = 0

    with parquet.ParquetWriter(file, schema) as writer:
        yield write
        if held:
            writer.write_table(pa.concat_tables(held))


@contextlib.contextmanager
def _csv(file: Any, schema: Any, path: str) -> Iterator[Write]:
    names = _as_text(pa.array(schema.names, pa.string())).to_pylist()

    def cells(table: Any) -> Any:
        return pa.table([_cells(column) for column in table.columns], names=names)

    options = csv.WriteOptions(delimiter="\t" if path.lower().endswith(".tsv") else ",")
    with csv.CSVWriter(file, cells(schema.empty_table()).schema, write_options=options) as writer:
        yield lambda table: writer.write_table(cells(table))


def _cells(column: Any) -> Any:
    """A list becomes JSON, and bytes base64."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if pa.types.is_nested(kind):
        texts = [None if x is None else _encode(x).decode() for x in column.to_pylist()]
    elif "binary" in str(kind):
        texts = [x and base64.b64encode(x).decode() for x in column.to_pylist()]
    else:
        return _as_text(column.cast(pa.string())) if "string" in str(kind) else column
    return _as_text(pa.array(texts, pa.string()))


def _as_text(strings: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    is_formula = compute.and_not(
        compute.match_substring_regex(strings, _FORMULA),
        compute.match_substring_regex(strings, _NUMBER),
    )
    return compute.if_else(is_formula, compute.binary_join_element_wise("'", strings, ""), strings)


@contextlib.contextmanager
def _json_lines(file: Any, schema: Any, path: str) -> Iterator[Write]:
    yield lambda table: file.write(b"".join(_encode(row) + b"\n" for row in table.to_pylist()))


_encode = msgspec.json.Encoder(enc_hook=str).encode

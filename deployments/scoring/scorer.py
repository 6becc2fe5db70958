"""Adds a model's outputs to a table, as columns. A row that fails gets the cause in their place."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from deployments.scoring.readers import PROBLEM
from serve_app import Server
from serve_app.config.strict import suggest
from serve_app.core.errors import Code, LoadError, RequestError
from serve_app.core.model_process import clear_command_line
from serve_app.core.tensors import DTYPES, Array

_MOST_ROWS = 1024
_IN_FLIGHT = 8
_MISSING = ["", "NA"]
_BAD_VALUE = (RequestError, ValueError, TypeError, pa.ArrowException)


class Scorer:
    def __init__(self, name: str, settings: dict[str, Any], columns: Any) -> None:
        """`columns` is the schema of the input. Raises LoadError."""
        clear_command_line()
        self._server, self._name = Server(**settings), name
        # The one with the most traffic, if that is split.
        self._version = self._server._host.data_plane.find(name).version
        config, metadata = self._server.config(name), self._server.metadata(name)
        if config.get("model_transaction_policy", {}).get("decoupled"):
            raise LoadError("a model that streams gives no one answer for a row")
        if "sequence_batching" in config:
            raise LoadError("a model with sequences cannot score single rows")
        self._empty_is_missing = config.get("backend") == "sklearn"
        self._has_rows = config["max_batch_size"] > 0
        self._rows = min(_MOST_ROWS, config["max_batch_size"]) or 1
        self._inputs = {x["name"]: x for x in metadata["inputs"] if x["name"] in columns.names}
        needed = [each["name"] for each in config["input"] if not each.get("optional")]
        for missing in needed if needed or self._inputs else [metadata["inputs"][0]["name"]]:
            if missing not in self._inputs:
                has = f"it has {columns.names[:50]}{suggest(missing, columns.names)}"
                raise LoadError(f"no column has the name of the input {missing!r}; {has}")
        self._outputs = {each["name"]: each for each in metadata["outputs"]}
        fields = [field.with_nullable(True) for field in columns]
        for output, kind in (
            *((k, self._type(v)) for k, v in self._outputs.items()),
            ("error", pa.string()),
        ):
            while any(field.name == output for field in fields):
                output += "_"  # The input's column keeps its name.
            fields.append(pa.field(output, kind))
        self.schema = pa.schema(fields)

    def _dims(self, tensor: dict[str, Any]) -> list[int]:
        """The shape of one row. A model that does not batch may still have a dimension for rows."""
        shape: list[int] = tensor["shape"]
        return shape[1:] if self._has_rows or (len(shape) > 1 and shape[0] in (1, -1)) else shape

    def _type(self, tensor: dict[str, Any]) -> Any:
        datatype = {"FP16": "FP32", "BF16": "FP32"}.get(tensor["datatype"], tensor["datatype"])
        kind = pa.string() if datatype == "BYTES" else pa.from_numpy_dtype(DTYPES[datatype])
        dims = self._dims(tensor)
        for _ in dims if dims != [1] else ():
            kind = pa.list_(kind)
        return kind

    def score(self, table: Any) -> Any:
        """`table` has the column `PROBLEM`, as a reader gives it."""
        parts = (table.slice(start, self._rows) for start in range(0, len(table), self._rows))
        added = pa.concat_tables(self._in_order(parts))
        kept = table.drop_columns(PROBLEM).columns
        return pa.Table.from_arrays([*kept, *added.columns], schema=self.schema)

    def _in_order(self, parts: Iterable[Any]) -> Iterator[Any]:
        """Several parts are under way, so that every instance and every step has work."""
        started: deque[tuple[Any, Any]] = deque()
        for part in parts:
            started.append((part, self._start(part)))
            if len(started) > _IN_FLIGHT:
                yield from self._finish(*started.popleft())
        while started:
            yield from self._finish(*started.popleft())

    def _start(self, part: Any) -> Any:
        """A call, or the error that kept it from being made."""
        try:
            if problems := part[PROBLEM].drop_null():
                raise ValueError(problems[0].as_py())
            inputs = {name: self._tensor(name, part[name]) for name in self._inputs}
            return self._server.submit(self._name, inputs, version=self._version)
        except _BAD_VALUE as error:
            return error

    def _finish(self, part: Any, call: Any) -> Iterator[Any]:
        """A part that fails is halved, until the rows at fault stand alone."""
        fields = list(self.schema)[-len(self._outputs) - 1 :]
        try:
            if isinstance(call, Exception):
                raise call
            result = call.result()
            columns = [self._column(name, result.get(name), len(part)) for name in self._outputs]
            columns.append(pa.nulls(len(part), pa.string()))
        except _BAD_VALUE as error:
            if isinstance(error, RequestError) and error.code == Code.NOT_FOUND:
                raise LoadError(f"{error}; --load-model NAME loads a model that it calls") from None
            if len(part) > 1:
                half = len(part) // 2
                yield from self._in_order([part.slice(0, half), part.slice(half)])
                return
            columns = [*(pa.nulls(1, field.type) for field in fields[:-1]), pa.array([str(error)])]
        yield pa.Table.from_arrays(columns, schema=pa.schema(fields))

    def _tensor(self, name: str, column: Any) -> Array:
        tensor, values = self._inputs[name], column.combine_chunks()
        dims, datatype = self._dims(tensor), tensor["datatype"]
        try:
            if pa.types.is_dictionary(values.type):
                values = values.dictionary_decode()
            if _is_text(values) and (math.prod(dims) != 1 or -1 in dims) and datatype != "BYTES":
                cells = [json.loads(cell or "null") for cell in values.to_pylist()]  # As in a CSV.
                values = pa.array(cells)
            shape: list[int] = []
            while _is_list(values):
                lengths = set(compute.list_value_length(values).to_pylist())
                if len(lengths) != 1 or None in lengths:
                    raise ValueError("a list is missing, or the lists differ in length")
                shape += lengths
                values = values.flatten()
            if self._empty_is_missing and _is_text(values):
                values = values.fill_null("")
            array = _as_numpy(values, datatype)
            if len(shape) != len(dims):
                shape = dims if dims.count(-1) < 2 else [*[1] * (len(dims) - 1), -1]
            rows = [len(column)] if len(dims) < len(tensor["shape"]) else []
            return array.reshape(*rows, *shape)
        except _BAD_VALUE as error:
            raise ValueError(f"column {name!r}: {error}") from None

    def _column(self, name: str, array: Array | None, rows: int) -> Any:
        tensor = self._outputs[name]
        kind, dims = self._type(tensor), self._dims(tensor)
        if array is None:
            return pa.nulls(rows, kind)
        array = array[None] if len(dims) == len(tensor["shape"]) else array
        if (
            array.ndim != len(dims) + 1
            or len(array) != rows
            or (dims == [1] and array.size != rows)
        ):
            raise ValueError(f"output {name!r} has shape {list(array.shape)} for {rows} rows")
        flat = array.reshape(-1)
        if tensor["datatype"] == "BYTES":
            values = pa.array(
                [each.decode(errors="backslashreplace") for each in flat], pa.string()
            )
        else:
            values = pa.array(
                flat.astype(np.float32)
                if "F" in tensor["datatype"] and flat.itemsize == 2
                else flat
            )
        for axis in range(len(dims), 0, -1) if dims != [1] else ():
            offsets = (
                np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
            )
            values = pa.ListArray.from_arrays(offsets, values)
        return values

    def close(self) -> None:
        self._server.close()


def _is_text(values: Any) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def _is_list(values: Any) -> bool:
    return isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def _as_numerals(cells: Any, datatype: str) -> Any:
    """Text as pandas, R and spreadsheets write it, in a form that Arrow converts."""
    cells = compute.utf8_trim_whitespace(cells)
    cells = compute.if_else(compute.is_in(cells, pa.array(_MISSING, cells.type)), None, cells)
    if "F" not in datatype:  # pandas writes 1.0 in a column that has a gap.
        cells = compute.replace_substring_regex(cells, r"\.0*$", "")
    for word, digit in (("true", "1"), ("false", "0")):
        cells = compute.replace_substring_regex(cells, f"(?i)^{word}$", digit)
    return cells


def _as_numpy(values: Any, datatype: str) -> Array:
    """A missing number is NaN where the datatype has that. Any other missing value is an error."""
    is_float = "F" in datatype
    if datatype == "BYTES":
        is_bytes = pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type)
        values = (values if is_bytes else values.cast(pa.string())).cast(pa.binary())
    else:
        if _is_text(values):
            values = _as_numerals(values, datatype)
        kind = pa.float64() if is_float else pa.from_numpy_dtype(DTYPES[datatype])
        values = (
            values
            if is_float and pa.types.is_floating(values.type)
            else values.cast(kind, safe=not is_float)
        )
    if values.null_count and not is_float:
        raise ValueError("a value is missing")
    return np.asarray(values.to_numpy(zero_copy_only=False), DTYPES[datatype])

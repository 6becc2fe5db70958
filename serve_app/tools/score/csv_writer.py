"""Writing CSV and TSV, in the dialect of the file that was read."""

import codecs
import functools
import re
from typing import Any

import pyarrow as pa
from pyarrow import compute

from serve_app.tools.score.cells import as_text
from serve_app.tools.score.csv_records import records
from serve_app.tools.score.dialect import Dialect
from serve_app.tools.score.files import FileError, Part, Source

_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_SIGNED_NUMBER = (
    r"(?i)^\s*[+-]([\p{Nd}\p{Z}\p{Sc}.,'\x{2019}()/:-]*(\d(e[+-]?\d+)?\p{Z}?[%°]?\pL{0,4})?"
    r"|inf|infinity|nan)\s*$"
)
"""Also a telephone number, an amount with its unit, or a dash for nothing. None can call code."""


class CsvWriter:
    """Rows that came from a file of the same dialect are copied as they stand."""

    def __init__(self, file: Any, format: str, source: Source, added: list[str]) -> None:
        self._file, self._dialect = file, _dialect_for(format, source.dialect or Dialect())
        self._copies = self._dialect.header is not None
        self._separator = self._dialect.delimiter + " " * self._dialect.padded
        self._encode = codecs.getincrementalencoder(self._dialect.encoding)().encode
        self._file.write(self._encode(self._dialect.byte_order_mark))
        for title in self._dialect.titles:
            cells = next(records(iter([title + "\n"]), self._dialect)).cells
            self._write(_one_row(cells or [""]), pa.array([title]), [])
        header = pa.array([self._dialect.header], pa.string())
        self._write(_one_row(source.schema.names), header, _one_row(added))

    def write(self, part: Part, added: Any) -> None:
        self._write(part.table.columns, part.lines, added.columns)

    def _write(self, kept: list[Any], lines: Any, added: list[Any]) -> None:
        texts = [self._text(column) for column in kept]
        formulas = [self._formulas(column) for column in texts]
        if not self._copies or lines.null_count or any(each.true_count for each in formulas):
            rewritten = self._joined(list(map(self._cells, texts, formulas)))
            if self._copies:
                changed = functools.reduce(compute.or_, formulas, lines.is_null())
                rewritten = compute.if_else(changed, rewritten, lines)
            lines = rewritten
        cells = [self._cells(text, self._formulas(text)) for text in map(self._text, added)]
        newline = self._dialect.newline
        text = newline.join(self._joined([lines, *cells]).to_pylist()) + newline
        try:
            self._file.write(self._encode(text))
        except UnicodeEncodeError as error:
            cause = f"{error.object[error.start]!r} cannot be written in {self._dialect.encoding}"
            raise FileError(f"{cause}; write Parquet or JSON Lines") from None

    def _text(self, column: Any) -> Any:
        text = as_text(column)
        if pa.types.is_floating(column.type):
            text = compute.replace_substring(text, ".", self._dialect.decimal)
        return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text

    def _formulas(self, text: Any) -> Any:
        """Which cells a spreadsheet would run. It takes off quotes, even where they are text."""
        if not self._dialect.has_quoting:
            text = compute.ascii_ltrim(text, '"')
        found = compute.match_substring_regex(text, _FORMULA).fill_null(False)
        if not found.true_count:
            return found
        numbers = compute.match_substring_regex(text.filter(found), _SIGNED_NUMBER)
        return compute.replace_with_mask(found, found, compute.invert(numbers))

    def _cells(self, text: Any, formulas: Any) -> Any:
        """An apostrophe keeps a formula text."""
        dialect = self._dialect
        if formulas.true_count:
            text = compute.if_else(formulas, compute.binary_join_element_wise("'", text, ""), text)
        special = rf"[\r\n{re.escape(dialect.delimiter)}]" + '|"' * dialect.has_quoting
        if dialect.quotes_all:
            special = "^"
        elif not self._copies:
            special += "|^$"  # An empty text differs from a null.
        needs_quotes = compute.match_substring_regex(text, special)
        if needs_quotes.true_count:
            doubled = compute.replace_substring(text, '"', '""')
            quoted = compute.binary_join_element_wise('"', doubled, '"', "")
            text = compute.if_else(needs_quotes, quoted, text)
        return text.fill_null("")

    def _joined(self, columns: list[Any]) -> Any:
        return compute.binary_join_element_wise(*columns, self._separator)


def _dialect_for(format: str, dialect: Dialect) -> Dialect:
    """The source's own, unless the suffixes ask to go from CSV to TSV or back."""
    if format == dialect.format:
        return dialect
    delimiter = "\t" if format == "tsv" else ","
    if delimiter == dialect.delimiter:
        return dialect
    return dialect._replace(
        delimiter=delimiter, padded=False, has_quoting=True, titles=(), header=None
    )


def _one_row(cells: list[str]) -> list[Any]:
    return [pa.array([cell]) for cell in cells]

"""A CSV file's header and dialect, from its first lines and the names of the model's inputs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from serve_app.tools.score.columns import Inputs, folded
from serve_app.tools.score.csv_records import Record, could_be_rows, records
from serve_app.tools.score.dialect import Dialect
from serve_app.tools.score.numerals import decimal_marks

_MOST_TITLES = 50


class Header(NamedTuple):
    dialect: Dialect
    start: int
    record: Record

    @property
    def end(self) -> int:
        return self.start + self.record.lines


def find_header(lines: list[str], format: str, inputs: Inputs) -> Header:
    """The first row that names the most inputs, with any delimiter. A line must have text."""
    delimiters = "\t,;|" if format == "tsv" else ",;\t|"
    if stated := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[0], re.IGNORECASE):  # For Excel.
        delimiters = stated[1]
    names = set(map(folded, inputs.datatypes))

    def rank(header: Header) -> tuple[int, bool, int, int]:
        cells = [cell for cell in header.record.cells if cell.strip()]
        named = len(names.intersection(folded(cell) for cell in cells if len(cell) < 1000))
        return named, len(cells) > 1 and named > 0, -header.start, len(header.record.cells)

    candidates = (
        header
        for delimiter in delimiters
        for header in _candidates(lines, delimiter)
        if header.start or not stated
    )
    header = max(candidates, key=rank, default=Header(Dialect(), 0, Record(lines[0], [])))
    if len(header.record.cells) == 1:
        fitting = (each for each in delimiters if _is_one_column(lines[header.end :], each))
        header = header._replace(dialect=Dialect(next(fitting, delimiters[0])))
    return header


def _candidates(lines: list[str], delimiter: str) -> Iterator[Header]:
    above: list[str] = []
    for start, line in enumerate(lines[:_MOST_TITLES]):
        dialect = Dialect(delimiter, 0 < line.count(delimiter) == line.count(delimiter + " "))
        record = next(records(iter(lines[start:]), dialect))
        spanned = lines[start : start + record.lines]
        if record.lines > 1 and could_be_rows(spanned, dialect, len(record.cells)):
            record = Record(line, dialect.split(line), has_stray_quote=True)
        is_in_table = len(above) == len(record.cells) and all(above)
        if line.strip() and not is_in_table:
            yield Header(dialect, start, record)
        above = [] if line.startswith("#") else record.cells


def _is_one_column(lines: list[str], delimiter: str) -> bool:
    return all(len(record.cells) <= 1 for record in records(iter(lines), Dialect(delimiter)))


def has_quoting(header: Header, lines: list[str]) -> bool:
    """Some programs quote the cells between tabs, and some never do. Stray quotes tell which."""
    if header.dialect.delimiter != "\t":
        return True
    rows = records(iter(lines[header.start :]), header.dialect, len(header.record.cells))
    stray = quoted = 0
    for number, row in enumerate(rows):
        if row.has_stray_quote or _has_bare_quote(row):
            stray += 1
        elif '"' in row.text:
            if number == 0 or re.search(r'["\t\r\n]', "".join(row.cells)):
                return True  # Only a program that quotes writes such a header or cell.
            quoted += 1
    return not stray or quoted > stray


def _has_bare_quote(row: Record) -> bool:
    return any('"' in cell and _quoted(cell) not in row.text for cell in row.cells)


def quotes_all(rows: list[Record]) -> bool:
    return all(_quoted(cell) in row.text for row in rows for cell in row.cells)


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def decimal_mark(rows: list[list[str]], numeric: list[int], delimiter: str) -> str | None:
    """The mark in the model's `numeric` columns, or else in the others. None if it is in doubt."""
    marks = decimal_marks(row[at] for row in rows for at in numeric)
    if delimiter == ",":
        return "," if marks == {","} else "."
    marks = marks or decimal_marks(cell for row in rows for cell in row)
    if len(marks) == 1:
        return marks.pop()
    return None if marks or delimiter == ";" else "."

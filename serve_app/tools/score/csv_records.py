"""The records of a CSV file. A stray quote never takes the next rows into its cell."""

import csv
import re
from collections import deque
from collections.abc import Iterator

import msgspec

from serve_app.tools.score.dialect import Dialect

_MOST_LINES = 100_000
"""A quote that is still open after this many is a stray one."""
_NUMBER = re.compile(r"\s*[+-]?\d[\d.,]*\s*")


class Record(msgspec.Struct, gc=False):
    text: str
    cells: list[str]
    lines: int = 1
    has_stray_quote: bool = False
    """If so, the record is one line, whose quotes were read as text."""


def records(
    lines: Iterator[str], dialect: Dialect, width: int | None = None, trusts_quotes: bool = False
) -> Iterator[Record]:
    """`width` is the header's. With it, a record of several lines must be a plausible row."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while len(taken) < _MOST_LINES:
            line = again.popleft() if again else next(lines, "")
            if not line:
                return
            taken.append(line)
            yield line

    def is_one_row(cells: list[str]) -> bool:
        if width is None or trusts_quotes:
            return True
        return len(cells) == width and not _are_rows(taken, dialect, width)

    while True:
        try:
            for cells in dialect.reader(feed()):
                if len(taken) == 1:
                    yield Record(taken.pop(), cells)
                elif is_one_row(cells):
                    yield Record("".join(taken), cells, len(taken))
                    taken.clear()
                else:
                    break
            else:
                return
        except csv.Error:
            pass
        yield Record(taken[0], dialect.split(taken[0]), has_stray_quote=True)
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def could_be_rows(lines: list[str], dialect: Dialect, width: int) -> bool:
    """Whether these lines would be rows too, if their quotes were text."""
    counts = [len(dialect.split(line)) for line in lines if line.strip()]
    return (
        len(counts) > 1
        and counts[0] == counts[-1] == width
        and 2 * counts.count(width) > len(counts)
    )


def _are_rows(lines: list[str], dialect: Dialect, width: int) -> bool:
    """Prose has commas but seldom tabs. So with commas it also takes a column of numbers."""
    if width == 1 or not could_be_rows(lines, dialect, width):
        return False
    rows = [cells for cells in map(dialect.split, lines) if len(cells) == width]
    has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))
    return has_numbers or dialect.delimiter == "\t"

"""How a CSV file is written."""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LONGEST_CELL = 2**24
"""Also how far an unclosed quote is followed."""


class Dialect(NamedTuple):
    delimiter: str = ","
    padded: bool = False
    """Whether a space follows each delimiter."""
    has_quoting: bool = True
    """If not, a quote is a character like any other."""
    quotes_all: bool = False
    format: str = "csv"
    """What the file's suffix says, which may be "csv" for one with tabs."""
    decimal: str = "."
    newline: str = "\n"
    encoding: str = "utf-8"
    byte_order_mark: str = ""
    titles: tuple[str, ...] = ()
    """The lines above the header."""
    header: str | None = None
    """The header's own text."""

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """It raises csv.Error for a quote that does not close at the end of its cell."""
        csv.field_size_limit(_LONGEST_CELL)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=self.padded,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            strict=True,
        )

    def split(self, line: str) -> list[str]:
        """The cells of a line, if its quotes are text."""
        return next(self._replace(has_quoting=False).reader([line]))

"""What a start-up tells the operator."""

from collections.abc import Iterable
from typing import NamedTuple

from serve_app.frontends.ports import endpoints
from serve_app.log import printable
from serve_app.settings import Settings


class Progress(NamedTuple):
    lines: list[tuple[int, str]]
    """Each with its logging level."""
    finished: bool
    fatal: str


class Row(NamedTuple):
    model: str
    version: int | None
    failure: str


def table(rows: Iterable[Row]) -> str:
    cells = [("MODEL", "VERSION", "STATE", "REASON")]
    for model, version, failure in sorted(rows, key=lambda row: (row.model, row.version or 0)):
        state = "UNAVAILABLE" if failure else "READY"
        reason = printable(" ".join(failure.split()))
        cells.append((printable(model), "-" if version is None else str(version), state, reason))
    widths = [max(len(row[column]) for row in cells) for column in range(3)]
    return "\n".join(
        "  " + "  ".join([*map(str.ljust, row, widths), row[3]]).rstrip() for row in cells
    )


def failure_summary(rows: Iterable[Row]) -> str:
    """Empty if nothing failed."""
    failed = sorted({printable(row.model) for row in rows if row.failure})
    if not failed:
        return ""
    return f"{', '.join(failed)} failed to load; to serve the rest, set --exit-on-error false"


def addresses(settings: Settings) -> str:
    return "Serving " + " and ".join(f"{each.protocol} on {each}" for each in endpoints(settings))

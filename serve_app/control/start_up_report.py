"""What a start-up tells the operator."""

from collections.abc import Iterable

from serve_app.core.log import printable
from serve_app.routing.management import IndexEntry

_MOST_READY_ROWS = 50


def format_table(rows: list[IndexEntry]) -> str:
    """A line for each row. If many are ready, those get one line together."""
    others = [row for row in rows if row.state != "READY"]
    if len(rows) - len(others) > _MOST_READY_ROWS:
        rows = [*others, IndexEntry(f"({len(rows) - len(others)} versions)", None, "READY")]
    cells = [("MODEL", "VERSION", "STATE", "REASON")]
    for model, version, state, failure in rows:
        reason = printable(" ".join(failure.split()))
        cells.append((printable(model), "-" if version is None else str(version), state, reason))
    widths = [max(len(row[column]) for row in cells) for column in range(3)]
    lines = ("  ".join([*map(str.ljust, row, widths), row[3]]).rstrip() for row in cells)
    return "\n".join(f"  {line}" for line in lines)


def failure_summary(names: Iterable[str]) -> str:
    """One line that names the models that failed to load. Empty if none did."""
    failed = sorted(set(map(printable, names)))
    if not failed:
        return ""
    return f"{', '.join(failed)} failed to load; to serve the rest, set --exit-on-error false"

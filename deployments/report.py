"""What a start-up tells the operator."""

from collections.abc import Iterable
from typing import NamedTuple

from serve_app.control.orders import Row
from serve_app.frontends.ports import endpoints
from serve_app.log import printable
from serve_app.settings import Settings


class Progress(NamedTuple):
    lines: list[tuple[int, str]]
    """Each with its logging level."""
    finished: bool
    fatal: str


def table(rows: Iterable[Row]) -> str:
    cells = [("MODEL", "VERSION", "STATE", "REASON")]
    for model, version, state, failure in rows:
        reason = printable(" ".join(failure.split()))
        cells.append((printable(model), "-" if version is None else str(version), state, reason))
    widths = [max(len(row[column]) for row in cells) for column in range(3)]
    return "\n".join(
        "  " + "  ".join([*map(str.ljust, row, widths), row[3]]).rstrip() for row in cells
    )


def failure_summary(names: Iterable[str]) -> str:
    """Empty if nothing failed."""
    failed = sorted(set(map(printable, names)))
    if not failed:
        return ""
    return f"{', '.join(failed)} failed to load; to serve the rest, set --exit-on-error false"


def addresses(settings: Settings) -> str:
    proxied = ["HTTP through Serve's proxy"] * (settings.serve_proxy and settings.allow_http)
    own = [f"{each.protocol} on {each}" for each in endpoints(settings)]
    return "Serving " + ", ".join(proxied + own)

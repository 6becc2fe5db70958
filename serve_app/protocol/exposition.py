"""Prometheus's text format. `prometheus_client` would add `_total` to Triton's counters."""

import math
from collections.abc import Iterable, Mapping

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class Exposition:
    def __init__(self) -> None:
        self._families: dict[str, tuple[str, str, dict[str, float]]] = {}

    def add(
        self,
        name: str,
        kind: str,
        about: str,
        labels: Mapping[str, str],
        value: float,
        suffix: str = "",
    ) -> None:
        """Values of the same series add up. A family keeps the kind that it first had."""
        known, _, series = self._families.setdefault(name, (kind, about, {}))
        if known == kind:
            pairs = ",".join(f'{k}="{v.translate(_ESCAPES)}"' for k, v in sorted(labels.items()))
            line = name + suffix + (pairs and f"{{{pairs}}}")
            series[line] = series.get(line, 0) + value

    def add_histogram(
        self,
        name: str,
        about: str,
        labels: Mapping[str, str],
        bounds: Iterable[float],
        counts: Mapping[float | str, float],
        total: float,
    ) -> None:
        """`counts` are by the upper bound of their bucket."""
        for bound in (*bounds, math.inf):
            within = sum(count for upper, count in counts.items() if float(upper) <= bound)
            self.add(name, "histogram", about, {**labels, "le": _number(bound)}, within, "_bucket")
        self.add(name, "histogram", about, labels, total, "_sum")
        self.add(name, "histogram", about, labels, sum(counts.values()), "_count")

    def text(self) -> bytes:
        lines = []
        for name, (kind, about, series) in self._families.items():
            escaped = about.replace("\\", r"\\").replace("\n", r"\n")
            lines += [f"# HELP {name} {escaped}", f"# TYPE {name} {kind}"]
            lines += (f"{line} {_number(value)}" for line, value in series.items())
        return "\n".join([*lines, ""]).encode(errors="replace")


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    return str(int(value)) if value == int(value) and abs(value) < 2**63 else repr(value)

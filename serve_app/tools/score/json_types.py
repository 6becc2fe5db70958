"""The Arrow type that holds all the values of a JSON key unchanged, for a Parquet file."""

import functools
import itertools
import json
from collections import defaultdict
from typing import Any

import pyarrow as pa
from pyarrow import compute

_MOST_KEYS = 1000
_BEYOND_A_DOUBLE = r"[1-9](\.?\d){17}|\d[eE][+-]?([3-9]\d\d|\d{4})"


class _Values:
    """What has been seen in one place: under a key, or in the lists there."""

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        self.least = self.most = 0
        self.inner: defaultdict[str | None, _Values] = defaultdict(_Values)
        """By key, or under None for the items of lists."""

    def add(self, values: list[Any]) -> None:
        kinds = set(map(type, values)) - {type(None)}
        self.kinds |= kinds
        if int in kinds:
            whole = [value for value in values if type(value) is int]
            self.least, self.most = min(self.least, *whole), max(self.most, *whole)
        if kinds == {list}:
            self.inner[None].add(list(itertools.chain.from_iterable(filter(None, values))))
        if kinds == {dict}:
            for key in {key: None for value in values for key in value or ()}:
                if len(self.inner) <= _MOST_KEYS:
                    self.inner[key].add([value.get(key) for value in values if value])

    def has_floats(self) -> bool:
        return float in self.kinds or any(each.has_floats() for each in self.inner.values())

    def arrow_type(self) -> Any:
        """Raises TypeError if there is none."""
        if self.kinds == {list}:
            return pa.list_(self.inner[None].arrow_type())
        if self.kinds == {dict} and 0 < len(self.inner) <= _MOST_KEYS:
            return pa.struct([(key, each.arrow_type()) for key, each in self.inner.items()])
        if self.kinds == {int} and self.least >= -(2**63) and self.most < 2**63:
            return pa.int64()
        if self.kinds == {int} and self.least >= 0 and self.most < 2**64:
            return pa.uint64()
        if self.kinds - {int} == {float} and max(-self.least, self.most) <= 2**53:
            return pa.float64()
        for kinds, kind in ((set(), pa.null()), ({bool}, pa.bool_()), ({str}, pa.string())):
            if self.kinds == kinds:
                return kind
        raise TypeError


class Field:
    """A key's values. If no type holds them all, each stays its JSON text."""

    def __init__(self) -> None:
        self._values = _Values()
        self._has_long_numbers = False

    def add(self, cells: list[str | None]) -> None:
        try:
            self._values.add(_decoded(cells))
        except (ValueError, RecursionError):  # Too many digits, or too deep.
            self._values.kinds.add(object)
        matches = compute.match_substring_regex(pa.array(cells, pa.string()), _BEYOND_A_DOUBLE)
        self._has_long_numbers |= matches.true_count > 0

    @functools.cached_property
    def _own_type(self) -> Any:
        if self._has_long_numbers and self._values.has_floats():
            return None
        try:
            return self._values.arrow_type()
        except TypeError:
            return None

    @property
    def type(self) -> Any:
        return pa.string() if self._own_type is None else self._own_type

    def array(self, cells: list[str | None]) -> Any:
        if self._own_type is None:
            return pa.array([None if cell == "null" else cell for cell in cells], self.type)
        return pa.array(_decoded(cells), self.type)


def _decoded(cells: list[str | None]) -> list[Any]:
    values: list[Any] = json.loads("[" + ",".join(cell or "null" for cell in cells) + "]")
    return values

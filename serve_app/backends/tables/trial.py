"""Calling a model as it loads, on made-up rows, to see what it does and not to guess it."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from serve_app.backends.tables.casts import as_text
from serve_app.backends.tables.columns import PLAIN, Column
from serve_app.config.model_config import ModelConfig
from serve_app.config.signature import TensorSpec
from serve_app.core.log import logger
from serve_app.core.tensors import Array

T = TypeVar("T")
Inputs = dict[str, Array]

ROWS = 13
_PARTS = (0, 1, 4, ROWS)
_NUMBERS: tuple[Callable[[np.random.Generator, list[int]], Array], ...] = (
    lambda chance, shape: chance.uniform(0.1, 2.9, shape),
    lambda chance, shape: chance.integers(0, 2, shape),
    lambda chance, shape: np.ones(shape),
)
"""From those that show the most to those that the most models take."""
_TEXTS = (("one", "two words", "three more words"), ("1", "2", "3"), ("2020-01-02", "2021-03-04"))


def made_up_inputs(
    config: ModelConfig, columns: Mapping[str, Column], binary: Collection[str]
) -> Iterator[Inputs]:
    """Several sets of inputs, as a backend's `predict` takes them."""
    chance = np.random.default_rng(0)
    entries = [entry for entry in config.input if not entry.optional] or config.input
    specs = [TensorSpec(entry, config.max_batch_size > 0) for entry in entries]
    for numbers, texts in zip(_NUMBERS, _TEXTS, strict=True):
        inputs = {}
        for spec in specs:
            shape = [abs(size) for size in spec.model_shape]
            if spec.model_shape[:1] == (-1,):
                shape[0] = ROWS
            known = columns.get(spec.name, PLAIN).known
            if known or spec.dtype.hasobject:
                values = chance.choice(np.array(known[:1000] or texts, object), shape)
            else:
                values = numbers(chance, shape)
            if spec.name in binary:
                values = as_text(values)
            inputs[spec.name] = values if values.dtype == spec.dtype else _typed(values, spec)
        yield inputs


def _typed(values: Array, spec: TensorSpec) -> Array:
    try:
        return values.astype(spec.dtype)
    except (ValueError, OverflowError):  # The config has numbers where the model learnt text.
        return np.ones(values.shape, spec.dtype)


def first_result(call: Callable[[Any], T], candidates: Iterable[Any]) -> tuple[Any, T] | None:
    """The first of the candidates that the model takes, and what it gives for that."""
    for candidate in candidates:
        try:
            with np.errstate(all="ignore"):
                return candidate, call(candidate)
        except Exception:  # A model may refuse made-up values in any way.
            logger.debug("the model refused made-up rows", exc_info=True)
    return None


def rows_are_independent(
    call: Callable[[Inputs], list[Array]], inputs: Inputs, together: list[Array]
) -> bool:
    """Whether rows get in several calls what they got in one. If it takes gaps, so must those."""

    def is_alike_in_parts(whole: tuple[Inputs, list[Array]]) -> bool:
        for start, end in itertools.pairwise(_PARTS):
            apart = call({name: array[start:end] for name, array in whole[0].items()})
            if not all(_are_alike(a, b[start:end]) for a, b in zip(apart, whole[1], strict=True)):
                return False
        return True

    with_gaps = first_result(call, [{name: _with_gap(x) for name, x in inputs.items()}])
    wholes = filter(None, [(inputs, together), with_gaps])
    verdicts = (first_result(is_alike_in_parts, [whole]) for whole in wholes)
    return all(verdict is not None and verdict[1] for verdict in verdicts)


def _with_gap(array: Array) -> Array:
    array = array.copy()
    if array.dtype.kind in "fO":
        array[_PARTS[1]] = np.nan
    return array


def _are_alike(one: Array, other: Array) -> bool:
    """A product of matrices rounds differently for one row and for many."""
    if one.shape != other.shape:
        return False
    if one.dtype.kind == other.dtype.kind == "f":
        tolerance = 1e-10 if one.dtype == np.float64 else 1e-5
        return np.allclose(one, other, tolerance, tolerance, equal_nan=True)
    return bool((as_text(one) == as_text(other)).all())


def row_shape(array: Array) -> tuple[int, ...]:
    return tuple(size or -1 for size in array.shape[1:]) or (1,)

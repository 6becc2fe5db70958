"""Scoring on a cluster: Ray Data runs a `Scorer` in each of its actors, and keeps the order.

The file is read and written here, so it need not be on the nodes. It goes through the cluster in
portions, since Ray Data takes tables from a driver only all at once. Only the columns that the
model reads leave this process.
"""

import argparse
import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError

from serve_app.core.errors import LoadError, describe
from serve_app.tools.score.files import Part
from serve_app.tools.score.scorer import Scorer, Scoring
from serve_app.tools.score.tensors import Converter

_PORTION_BYTES = 256 * 2**20


class _Actor:
    """A table travels as one value in Arrow's own format, which Ray Data then leaves as it is."""

    def __init__(self, name: str, settings: dict[str, Any], converter: Converter) -> None:
        self._scorer, self._converter = Scorer(name, settings), converter

    def __call__(self, batch: Any) -> Any:
        scored = (self._scorer.score(table, self._converter) for table in _unpacked(batch))
        return pa.concat_tables(map(_packed, scored))


def _packed(table: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.table({"table": pa.array([sink.getvalue().to_pybytes()], pa.large_binary())})


def _unpacked(batch: Any) -> Iterator[Any]:
    return (pa.ipc.open_stream(value.as_buffer()).read_all() for value in batch["table"])


def _signature_or_cause(*arguments: Any) -> Any:
    try:
        with contextlib.closing(Scorer(*arguments)) as scorer:
            return scorer.inputs, scorer.schema
    except LoadError as error:
        return str(error)


@contextlib.contextmanager
def scoring(name: str, settings: dict[str, Any], given: argparse.Namespace) -> Iterator[Scoring]:
    """Raises LoadError."""
    try:
        ray.init(given.ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise LoadError(f"cannot connect to Ray at {given.ray_address}: {error}") from None
    try:
        resources = ray.cluster_resources()
        gpus = given.gpus or 0
        if gpus > resources.get("GPU", 0):
            raise LoadError(f"--gpus is {gpus:g}, but the cluster has {resources.get('GPU', 0):g}")
        needs: dict[str, Any] = {"num_cpus": 1, "num_gpus": gpus}
        arguments = (name, settings if gpus else settings | {"force_cpu": True})
        signature = ray.get(
            ray.remote(max_calls=1, **needs)(_signature_or_cause).remote(*arguments)
        )
        if isinstance(signature, str):
            raise LoadError(signature)
        most = given.workers or max(1, int(resources["GPU"] / gpus if gpus else resources["CPU"]))
        inputs, schema = signature
        yield Scoring(inputs, schema, functools.partial(_scored, arguments, needs, most))
    except RayError as error:
        cause = describe(getattr(error, "cause", None) or error)
        raise LoadError(f"the cluster failed: {cause}") from None
    finally:
        ray.shutdown()


def _scored(
    arguments: tuple[Any, ...],
    needs: dict[str, Any],
    most: int,
    parts: Iterator[Part],
    converter: Converter,
) -> Iterator[tuple[Part, Any]]:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    while portion := _portion(parts):
        scored = ray.data.from_arrow([_packed(part.inputs) for part in portion]).map_batches(
            _Actor,
            batch_size=1,
            batch_format="pyarrow",
            fn_constructor_args=(*arguments, converter),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=most),
            **needs,
        )
        batches = scored.iter_batches(batch_size=None, batch_format="pyarrow")
        yield from zip(portion, (x for batch in batches for x in _unpacked(batch)), strict=True)


def _portion(parts: Iterator[Part]) -> list[Part]:
    portion, size = [], 0
    while size < _PORTION_BYTES and (part := next(parts, None)) is not None:
        portion.append(part)
        size += max(part.table.nbytes, part.inputs.nbytes, part.lines.nbytes if part.lines else 0)
    return portion

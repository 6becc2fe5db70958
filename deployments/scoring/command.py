"""`manta score`: from the reader through the model to the writer, here or on a cluster."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from deployments.scoring import readers, writers
from deployments.scoring.scorer import Scorer
from serve_app.core.errors import LoadError
from serve_app.core.log import printable
from serve_app.core.model_process import allow_signal_handlers


def run(name: str, settings: dict[str, Any], given: argparse.Namespace) -> int:
    with _about(given.output):
        target = readers.Location.of(given.output)
    with _about(given.input):
        source = readers.read(readers.Location.of(given.input))
    tables = _reading(source.tables, given.input)
    rows = failed = 0
    with contextlib.ExitStack() as stack:
        if given.ray_address:
            from deployments.scoring import on_ray

            cluster = on_ray.scoring(name, settings, source.schema, tables, given)
            schema, scored = stack.enter_context(cluster)
        else:
            allow_signal_handlers(reserved=[signal.SIGINT, signal.SIGTERM])
            scorer = stack.enter_context(contextlib.closing(Scorer(name, settings, source.schema)))
            schema, scored = scorer.schema, map(scorer.score, tables)
        stack.enter_context(_about(given.output))
        write = stack.enter_context(writers.writing(target, schema))
        progress = stack.enter_context(tqdm(total=source.rows, unit=" rows", mininterval=0.5))
        for table in scored:
            write(table)
            errors = table.columns[-1].drop_null()
            if len(errors) and not failed:
                progress.write(f"The first error: {printable(errors[0].as_py()[:500])}", sys.stderr)
            rows, failed = rows + len(table), failed + len(errors)
            progress.update(len(table))
    causes = f"; {failed:,} failed, and have the cause in {schema.names[-1]!r}" if failed else ""
    print(f"Wrote {rows:,} rows to {given.output}{causes}")
    return int(0 < rows == failed)


def _reading(tables: Iterator[Any], file: str) -> Iterator[Any]:
    with _about(file):
        yield from filter(len, tables)


@contextlib.contextmanager
def _about(file: str) -> Iterator[None]:
    """Turn the errors of a file into one that names it."""
    try:
        yield
    except (readers.FileError, OSError, pa.ArrowException) as error:
        hint = "; save it as CSV UTF-8" if "CSV" in str(error) and "UTF8" in str(error) else ""
        raise LoadError(printable(f"{file}: {str(error)[:500]}{hint}")) from None

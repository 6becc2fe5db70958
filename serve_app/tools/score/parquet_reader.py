"""Reading Parquet."""

from typing import Any

import pyarrow as pa
from pyarrow import parquet

from serve_app.tools.score.columns import Inputs
from serve_app.tools.score.files import PART_BYTES, PROBLEM, Location, Part, Source
from serve_app.tools.score.numerals import Notation


def read(location: Location, inputs: Inputs) -> Source:
    file = parquet.ParquetFile(location.open(), buffer_size=2**20, pre_buffer=False)
    positions = inputs.find(file.schema_arrow.names)
    groups = (file.metadata.row_group(n) for n in range(file.num_row_groups))
    widest = max((each.total_byte_size // max(1, each.num_rows) for each in groups), default=0)
    batches = file.iter_batches(max(1, min(inputs.part_rows, 4 * PART_BYTES // max(1, widest))))

    def part(batch: Any) -> Part:
        columns = {name: batch.column(at) for name, at in positions.items()}
        columns[PROBLEM] = pa.nulls(len(batch), pa.string())
        return Part(pa.table(batch), pa.table(columns))

    parts = map(part, filter(len, batches))
    return Source(file.schema_arrow, parts, Notation(), {}, file.metadata.num_rows)

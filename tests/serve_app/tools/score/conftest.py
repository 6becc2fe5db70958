import csv
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.repository import io


@pytest.fixture
def score(repo, manta, tmp_path):
    """Scores a file with this content, and gives the result's rows, or the command's error.

    The model `half` halves X, and fails a whole batch for a 13. `same` gives a text back.
    """
    answer = "reply(Y=get(r) / (2 if 13 not in get(r) else None))"
    repo.each("half", "max_batch_size: 4" + io("FP32"), answer)
    repo.each("same", "max_batch_size: 8" + io("BYTES"))

    def run(name, content, out="out.jsonl", model="half", flags=(), raw=False):
        if isinstance(content, pa.Table):
            parquet.write_table(content, tmp_path / name, row_group_size=700)
        else:
            (tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        (tmp_path / out).unlink(missing_ok=True)
        done = manta("score", repo.path / model, tmp_path / name, tmp_path / out, *flags)
        run.printed = done.out + done.err
        if isinstance(done.status, str):
            assert not any(tmp_path.glob(f"{out}*"))
            return done.status
        if raw:
            return (tmp_path / out).read_bytes().decode(errors="surrogateescape")
        if out.endswith("parquet"):
            return parquet.read_table(tmp_path / out)
        with (tmp_path / out).open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file) if out.endswith("csv") else map(json.loads, file))

    return run

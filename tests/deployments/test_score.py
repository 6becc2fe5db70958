"""`manta score`."""

import csv
import json
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from onnx import TensorProto, helper
from pyarrow import parquet

from tests.support import habits
from tests.support.pipelines import ensemble, step
from tests.support.processes import MANTA
from tests.support.repository import io, tensor
from tests.support.s3 import S3Server


@pytest.fixture
def score(repo, manta, tmp_path):
    """Scores a file with this content. The model halves X, and fails a whole batch for a 13."""
    answer = "reply(Y=get(r) / (2 if 13 not in get(r) else None))"
    repo.each("half", "max_batch_size: 4" + io("FP32"), answer)

    def run(name, content, out="out.jsonl", model="half"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        done = manta("score", repo.path / model, tmp_path / name, tmp_path / out)
        if isinstance(done.status, str):
            assert not any(tmp_path.glob("out.*"))
            return done.status
        if out.endswith("parquet"):
            return parquet.read_table(tmp_path / out)
        with (tmp_path / out).open(newline="") as file:
            return list(csv.reader(file) if out.endswith("csv") else map(json.loads, file))

    return run


def as_parquet(table):
    parquet.write_table(table, sink := pa.BufferOutputStream(), row_group_size=700)
    return sink.getvalue().to_pybytes()


def test_columns_and_order_are_kept_and_a_bad_row_stops_nothing(repo, score):
    ensemble(
        repo,
        "quarter",
        "max_batch_size: 4" + io("FP32"),
        step("half", "X", "t"),
        step("half", "t", "Y"),
    )
    table = pa.table(
        {"Y": list(map(str, range(2500))), "X": np.arange(2500), "error": [b"\xff"] * 2500}
    )
    got = score("in.parquet", as_parquet(table), "out.parquet", "quarter")
    assert got.column_names == ["Y", "X", "error", "Y_", "error_"]
    assert got.select(table.column_names) == table
    assert got["Y_"].to_pylist() == [None if x in (13, 26) else x / 4 for x in range(2500)]
    assert len(got["error_"].drop_null()) == 2 and "TypeError" in got["error_"][13].as_py()


@pytest.mark.parametrize(
    "text",
    [
        'id,X\n007,1\n"a,\n;é",3.0\n',
        '\ufeff"id","X"\r\n"007","1"\r\n\r\n"a,\n;é", 3e0\r\n\r\n',
        'id;X\r007;1\r"a,\n;é";3',
        'sep=;\r\nid;X\r\n007;1\r\n"a,\n;é";3\r\n',
        'id\tX\n007\t1\n"a,\n;é"\t3\n',
    ],
)
def test_a_csv_as_spreadsheets_save_it(score, text):
    rows = [(row["id"], row["Y"], row["error"]) for row in score("in.CSV", text)]
    assert rows == [("007", 0.5, None), ("a,\n;é", 1.5, None)]


def test_cells_as_pandas_and_r_write_them_and_one_version_for_all(repo, score):
    answer = "reply(Y=get(r) + get(r, 'N') + int(self.args['model_version']))"
    options = {"serve.yaml": "traffic: {1: 60, 2: 40}"}
    repo.each("sum", io("FP64") + tensor("input", "N"), answer, versions=(1, 2), files=options)
    rows = score("in.csv", "X,N,,\n" + "True,1.0,,\nNA,2,,\n" * 20, model="sum")
    assert [(row["Y"], row["error"]) for row in rows] == [(3, None), (None, None)] * 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "size"), [([], 32), (["--backend-config=onnxruntime,default-max-batch-size=8"], 8)]
)
def test_a_model_with_no_batch_size_gets_a_large_one(repo, manta, tmp_path, flags, size):
    nodes = [
        helper.make_node("Size", ["X"], ["rows"]),
        helper.make_node("Mul", ["X", "rows"], ["Y"]),
    ]
    spec = (TensorProto.INT64, ["n", 1])
    model = repo.onnx("rows", nodes, {"X": spec}, {"Y": spec})
    (tmp_path / "in.csv").write_text("X\n" + "1\n" * 64)
    manta("score", model, tmp_path / "in.csv", tmp_path / "out.parquet", *flags)
    assert parquet.read_table(tmp_path / "out.parquet")["Y"].to_pylist() == [size] * 64


def test_a_model_that_takes_the_process_for_its_own(repo, tmp_path):
    habits.add_model(repo)
    (tmp_path / "in.csv").write_text("X\n1")
    subprocess.run([*MANTA, "score", repo.path / "habits", "in.csv", "out.csv"], cwd=tmp_path)
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == '"1","1",'


def test_bad_cells_and_rows_of_a_csv_keep_their_places(score):
    rows = score("in.csv", 'id;X\nshort\n\n"a\nb";2\nb;1,5\nc;1;long\nd;\ne;4\nlast')
    assert [row["Y"] for row in rows] == [None, 1, None, None, None, 2, None]
    errors = [row["error"] for row in rows]
    assert errors[0].endswith("1 cells, not 2: short") and errors[3].endswith("c;1;long")
    assert "column 'X'" in errors[2] and "1,5" in errors[2] and errors[4] is None


def test_bad_lines_of_json_keep_their_places(score):
    lines = ['{"X": "one"}', '{"X": 2, "at": "2020-01-01"}', "{oops", "", '{"X": 3.5, "new": [1]}']
    rows = score("in.jsonl", "\ufeff" + "\r\n".join([*lines, "[1]", '{"X": 6}']))
    assert [row["Y"] for row in rows] == [None, 1, None, 1.75, None, 3]
    assert rows[0]["error"].endswith(lines[0]) and rows[2]["error"].endswith("{oops")
    assert rows[1]["at"] == "2020-01-01" and rows[3]["new"] == [1]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("in.csv", "id,X\né,1".encode("utf-16"), "save it as CSV UTF-8"),
        ("in.csv", "id,X\né,1".encode("cp1252"), "save it as CSV UTF-8"),
        ("in.csv", "é,X\n1,1".encode("cp1252"), "save it as CSV UTF-8"),
        ("in.csv", "id,x\n1,1", "did you mean 'x'"),
        ("in.csv", "X,X\n1,1", "several columns are named 'X'"),
        ("in.csv", "", "Empty CSV"),
        ("in.parquet", "junk", "in.parquet: "),
        ("in.jsonl", '[{"X": 1}]', "one JSON object on each line"),
        ("in.xlsx", "", "must end in"),
    ],
)
def test_a_file_that_cannot_be_read(score, name, content, says):
    assert says in score(name, content)


@pytest.mark.slow
def test_files_in_an_object_store(score, repo, manta, monkeypatch):
    for name, value in S3Server.environment.items():
        monkeypatch.setenv(name, value)
    with S3Server() as store:
        url = store.bucket()
        store.put(f"{url}/in.csv", b"X\n3")
        server, _, bucket = url.removeprefix("s3://").removeprefix("http://").partition("/")
        first, second = (
            f"s3://{bucket}/{name}?scheme=http&region=us-east-1&endpoint_override={server}"
            for name in ("in.csv", "out.parquet")
        )
        assert manta("score", repo.path / "half", first, second).status == 0
        assert parquet.read_table(second)["Y"].to_pylist() == [1.5]


def test_text_stays_text_in_a_spreadsheet(repo, score):
    repo.each("same", "max_batch_size: 8" + io("BYTES"))
    cells = ["=1+1", "@cmd", "-2+3", " +x", "\tx", "-5", "plain"]
    lines = "\n".join(json.dumps({"X": cell, "=head": 1}) for cell in cells)
    header, *rows = score("in.jsonl", lines, "out.csv", "same")
    wanted = [*(f"'{cell}" for cell in cells[:5]), "-5", "plain"]
    assert header[1] == "'=head" and [r[0] for r in rows] == [r[2] for r in rows] == wanted


@pytest.mark.parametrize("batching", ["max_batch_size: 8", ""])
def test_lists_of_different_lengths(repo, score, batching):
    config = (
        batching + tensor("input", "X", "INT64", [-1]) + tensor("output", "Y", "INT64", [-1, 1])
    )
    repo.each(
        "column", config, "reply(Y=get(r)[..., None])" if batching else "reply(Y=get(r)[:1, None])"
    )
    rows = score("in.csv", 'X\n"[1,2]"\n[3]\n[1.5]\n"[4,5]"', model="column")
    wanted = [[[1], [2]], [[3]], None, [[4], [5]]] if batching else [1, 3, None, 4]
    assert [row["Y"] for row in rows] == wanted and "column 'X'" in rows[2]["error"]

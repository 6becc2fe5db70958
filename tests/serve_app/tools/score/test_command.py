"""`manta score`."""

import os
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
    got = score("in.parquet", table, "out.parquet", "quarter")
    assert got.column_names == ["Y", "X", "error", "Y_", "error_"]
    assert got.select(table.column_names) == table
    assert got["Y_"].to_pylist() == [None if x in (13, 26) else x / 4 for x in range(2500)]
    assert len(got["error_"].drop_null()) == 2 and "TypeError" in got["error_"][13].as_py()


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
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "1,1,"


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("in.csv", "id,X\né,1".encode("utf-16"), "save it as CSV UTF-8"),
        ("in.csv", "id,X\né,1".encode("cp1252"), "save it as CSV UTF-8"),
        ("in.csv", "é,X\n1,1".encode("cp1252"), "save it as CSV UTF-8"),
        ("in.csv", "id,Z\n1,1", "no column has the name of the input 'X'; it has ['id', 'Z']"),
        ("in.csv", "x, x\n1,1", "several columns are named 'X'"),
        ("in.csv", 'X,"note\n1,a\n2,b"\n', "the header, has a quote that does not close"),
        ("in.csv", "id,X\n1,1".encode("utf-16-le"), "--encoding"),
        ("in.jsonl", "", "it is empty"),
        ("in.csv", "X,X\n1,1", "several columns are named 'X'"),
        ("in.csv", "", "it is empty"),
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


def test_an_ascii_locale(score, repo, tmp_path):
    (tmp_path / "é.csv").write_text("é,X\nZoë,耳\né\n", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*MANTA, "score", repo.path / "same", "é.csv", "ü.csv"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | locale, check=True)
    lines = (tmp_path / "ü.csv").read_text(encoding="utf-8").splitlines()
    assert lines[:2] == ["é,X,Y,error", "Zoë,耳,耳,"]

"""`manta score` changes no value, on its way to the result or into the model."""

import datetime
import decimal
import json
import math

import pyarrow as pa
import pytest

from tests.support.repository import io

LINES = [
    '{"id": 9007199254740993, "n": 1, "mixed": "007", "X": 2, "deep": {"a": [1, 2.50]}}',
    '{"X": 4, "id": 0.5, "n": 1.0, "mixed": 7, "deep": {"b": null}, "at": "2020-01-01"}',
    '{"id": 123456789012345678901234567890, "n": null, "mixed": [true], "X": 6, "e": 1E400}',
]


def test_a_line_of_json_comes_out_as_it_came(score):
    written = score("in.jsonl", "\n".join(LINES), raw=True).splitlines()
    assert written == [f'{x[:-1]},"Y":{y}.0,"error":null}}' for y, x in enumerate(LINES, 1)]


def test_keys_whose_case_differs_from_line_to_line(score):
    rows = score("in.jsonl", '{"x": 2}\n{"X": 4}\n{"x": 1, "X": 6}')
    assert [row["Y"] for row in rows] == [1, 2, 3]


def test_json_keeps_its_spelling_in_a_csv(score):
    assert score("in.jsonl", "\n".join(LINES), "out.csv") == [
        ["id", "n", "mixed", "X", "deep", "at", "e", "Y", "error"],
        ["9007199254740993", "1", "007", "2", '{"a": [1, 2.50]}', "", "", "1.0", ""],
        ["0.5", "1.0", "7", "4", '{"b": null}', "2020-01-01", "", "2.0", ""],
        ["123456789012345678901234567890", "", "[true]", "6", "", "", "1E400", "3.0", ""],
    ]


@pytest.mark.parametrize(
    ("first", "last", "values"),
    [
        ("9007199254740993", "null", [9007199254740993, None]),
        ("1", "18446744073709551615", [1, 2**64 - 1]),
        ("1", "0.5", [1, 0.5]),
        ("[]", "[0.5, 1]", [[], [0.5, 1]]),
        ('{"a": "x"}', '{"a": null}', [{"a": "x"}, {"a": None}]),
        ("9007199254740993", "0.5", None),
        ("[9007199254740993]", "[0.5]", None),
        ("0.12345678901234567890123", "0.5", None),
        ('"1"', "1", None),
        ("true", "1.5", None),
        ("{}", "{}", None),
        pytest.param("1", "9" * 5000, None, id="5000 digits"),
    ],
)
def test_json_in_parquet_is_typed_or_stays_json(score, first, last, values):
    lines = [f'{{"X": 1, "v": {cell}}}' for cell in [first] * 1500 + [last]]
    got = score("in.jsonl", "\n".join(lines), "out.parquet")["v"].to_pylist()
    assert got[-2:] == (values or [first, last])


def test_bad_lines_of_json_keep_their_places_and_text(score):
    bad = ["{oops", "[1]", '{"X": 1, "X": 2}', '{"X": 1} {"X": 2}', '{"X": 1, "a": "\\ud83d"}']
    lines = ['{"X": "one", "a": 1}', *bad, "", '{"X": 3.5, "a": NaN}', '{"X": "6"}', "{}"]
    rows = score("in.jsonl", ("\ufeff" + "\r\n".join(lines)).encode() + b'\n{"a": "\xe9"}')
    assert [row["Y"] for row in rows] == [*[None] * 6, 1.75, 3, None, None]
    assert rows[0] == {"X": "one", "a": 1, "Y": None, "error": "column 'X': 'one' is no number"}
    assert all(row["error"].endswith(line) for row, line in zip(rows[1:], bad, strict=False))
    assert math.isnan(rows[6]["a"]) and "not UTF-8" in rows[-1]["error"]


@pytest.mark.parametrize("line", ['{"X": 1, "X": 2}', '{"X": 1, "a": "\\ud83d"}', '{"a": "\\x"}'])
@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_a_line_that_is_nearly_json_fails_alone(score, line, out):
    score("in.jsonl", '{"X": 2, "a": "b"}\n' + line, out)
    assert "Wrote 2 rows" in score.printed and "1 failed" in score.printed


def test_parquets_types_as_text(score):
    table = pa.table(
        {
            "X": [2.0],
            "big": pa.array([2**64 - 1], pa.uint64()),
            "money": [decimal.Decimal("12345678901234567890.10")],
            "at": pa.array([1_000_000_001], pa.timestamp("ns")),
            "day": [datetime.date(2020, 1, 2)],
            "far": [[{"a": -math.inf}]],
            "map": pa.array([[("k", 1.0)]], pa.map_(pa.string(), pa.float64())),
            "kind": pa.array(["a"]).dictionary_encode(),
        }
    )
    assert score("in.parquet", table, raw=True) == (
        '{"X":2.0,"big":18446744073709551615,"money":12345678901234567890.10,'
        '"at":"1970-01-01T00:00:01.000000001","day":"2020-01-02","far":[{"a":"-Infinity"}],'
        '"map":[["k",1.0]],"kind":"a","Y":1.0,"error":null}\n'
    )
    assert score("in.parquet", table, "out.csv")[1] == [
        *("2.0", "18446744073709551615", "12345678901234567890.10"),
        *("1970-01-01 00:00:01.000000001", "2020-01-02", '[{"a":"-Infinity"}]', '[["k",1.0]]'),
        *("a", "1.0", ""),
    ]


@pytest.mark.parametrize(
    ("datatype", "good", "bad"),
    [
        ("INT64", [9007199254740993, -(2**63), 3.0], [1.5, 2**63, 1e30]),
        ("UINT64", [2**64 - 1, 0], [-1, 2**64]),
        ("INT8", [-128, 127], [128, -129, 0.5]),
        ("UINT32", [2**32 - 1], [-1, 2**32]),
        ("BOOL", [True, 0, 1], [2, 0.5, -1]),
        ("FP64", [0.1, 2**53, 1e300, 6.02214076e23], [2**53 + 1]),
        ("FP32", [0.5, 2**24, 2**40], [2**24 + 1, 1e39, 1e-60, 1700000000123456789]),
        ("FP16", [2048], [2049, 70000]),
    ],
)
@pytest.mark.parametrize("form", ["csv", "jsonl", "lists", "parquet"])
def test_a_lossy_cast_is_an_error(repo, score, datatype, good, bad, form):
    repo.each("echo", "max_batch_size: 8" + io(datatype))
    if form == "parquet":
        typed = {
            x: pa.array([x], pa.uint64() if x in (2**63, 2**64 - 1) else None)
            for x in good + bad
            if x != 2**64
        }
        bad = [x for x in bad if x in typed]
        rows = [score("in.parquet", pa.table({"X": typed[x]}), model="echo")[0] for x in good + bad]
    elif form == "csv":
        rows = score("in.csv", "\n".join(map(str, ["X", *good, *bad])), model="echo")
    else:
        lines = (json.dumps({"X": [x] if form == "lists" else x}) for x in good + bad)
        rows = score("in.jsonl", "\n".join(lines), model="echo")
    assert [row["Y"] for row in rows] == good + [None] * len(bad)
    assert all("column 'X'" in row["error"] for row in rows[len(good) :])


def test_rounding(score):
    text = "X\n0.1\n1e12\n16777217\n0x10\n1e999\n1e-999\n"
    got = score("in.csv", text, "out.parquet")
    nearest = pa.array([0.05, 5e11], pa.float32()).to_pylist()
    assert got["Y"].to_pylist() == [*nearest, *[None] * 4]
    assert "16777217 would become 16777216" in got["error"][2].as_py()
    assert score("in.csv", text, flags=["--allow-rounding"])[2]["Y"] == 2**23


def test_a_text_input_gets_a_number_as_it_is_written(score):
    cells = ["1", "1.0", "1.50", "9007199254740993", "true"]
    rows = score(
        "in.jsonl", "\n".join(f'{{"X": {x}}}' for x in [*cells, '"[1]"', "null"]), model="same"
    )
    assert [row["Y"] for row in rows] == [*cells, "[1]", None]
    assert rows[-1]["error"] == "column 'X': a value is missing"

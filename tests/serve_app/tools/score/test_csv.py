"""`manta score` keeps the rows, cells and dialect of a CSV file."""

import csv
import io
import json
import random

import pytest


def column(rows, name):
    return [row[name] for row in rows]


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


@pytest.mark.parametrize(
    "cells",
    [
        ['"open', "b", "c", "d"],
        ["a", "b", "c", '"open'],
        ['"open', "b", 'shut"', "d"],
        ['"open', "b", '"open too', "d"],
        ['"Hi" he said', '"whole"', '5" disk', '"'],
    ],
)
@pytest.mark.parametrize("row", ["{id}\t{X}\n", "{X}\t{id}\n"])
def test_a_quote_in_a_tsv_is_text(score, cells, row):
    lines = [row.format(id="id", X="X"), *(row.format(id="u", X=cell) for cell in cells)]
    rows = score("in.tsv", "".join(lines), model="same")
    assert column(rows, "X") == column(rows, "Y") == cells
    written = score("in.tsv", "".join(lines), "out.tsv", "same", raw=True).splitlines()
    assert written[1:] == [f"{line[:-1]}\t{x}\t" for line, x in zip(lines[1:], cells, strict=True)]


def test_a_stray_quote_in_a_tsv_with_quoted_cells(score):
    rows = score("in.tsv", 'id\tX\n1\t"a\tb"\n2\t"open\n3\t"c"\n"4"\t"d\n', model="same")
    assert column(rows, "Y") == ["a\tb", '"open', "c", None]
    assert "stray quote on line 3" in score.printed


@pytest.mark.parametrize("later", ["c", '"c"', 'c"', '"c,d"'])
def test_an_unclosed_quote_in_a_csv_fails_its_row_alone(score, later):
    rows = score("in.csv", f'id,X\n"open,2\nb,4\n{later},6\nd,8\n')
    assert column(rows, "Y") == [None, 2, 3, 4]
    assert "line 2 has a quote" in rows[0]["error"] and rows[0]["id"] == '"open'


def test_an_unclosed_quote_is_not_followed_to_the_end_of_a_long_file(score):
    text = 'id,X\n"open,2\n' + "\n" * 200_000 + 'shut",4\n'
    assert column(score("in.csv", text), "Y") == [None, 2]


def test_lines_that_could_be_one_row_or_two(score):
    text = 'id,X\na,"Hello\nWell, bye"\n'
    assert column(score("in.csv", text, model="same"), "Y") == ["Hello\nWell, bye"]
    assert "Lines 2 to 3 are one row" in score.printed
    rows = score("in.csv", text, model="same", flags=["--quoting=none"])
    assert column(rows, "Y") == ['"Hello', ' bye"']
    rows = score("in.tsv", 'id\tX\n1\t"a\n2\tb"\n', model="same", flags=["--quoting=csv"])
    assert column(rows, "Y") == ["a\n2\tb"]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_pythons_writer_wrote(score, delimiter):
    chance = random.Random(0)
    pieces = ["word", " ", '"', "\n", "\r\n", ",", ";", "é", "\0", "\u2028"]
    texts = ["a" + "".join(chance.choices(pieces, k=4)) for _ in range(3000)]
    rows = [[str(number), text, text[::-1]] for number, text in enumerate(texts)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([["id", "X", "z"], *rows])
    got = score("in.csv", file.getvalue(), model="same")
    assert [[row["id"], row["Y"], row["z"]] for row in got] == rows


def test_one_column_keeps_its_empty_cells(score):
    assert column(score("in.csv", "X\n\n2\n\n4\n\n"), "Y") == [None, 1, None, 2, None]
    cells = ["a", "", " ", "b, c", ""]
    assert column(score("in.csv", 'X\na\n\n \nb, c\n""', model="same"), "Y") == cells


def test_ragged_rows_keep_their_places_and_text(score):
    rows = score("in.csv", 'id;X\nshort\n"a\nb";2\nb;one\nc;1;long\nd;\ne;4\nlast')
    assert column(rows, "Y") == [None, 1, None, None, None, 2, None]
    assert column(rows, "id") == ["short", "a\nb", "b", "c", "d", "e", "last"]
    assert column(rows, "error")[:5] == [
        "line 2 has 1 cells, not 2: short",
        None,
        "column 'X': 'one' is no number",
        "line 6 has 3 cells, not 2: c;1;long",
        None,
    ]


def test_blank_lines_are_counted_and_left_out(score):
    assert column(score("in.csv", "id,X\na,2\n\n  \n,\nb,4\n,\n"), "Y") == [1, 2]
    assert "left out: 4" in score.printed


@pytest.mark.parametrize("header", ["id,x", " ID , X ", "id, X", "id,X\u00a0", "X_,X"])
def test_a_header_in_another_case_or_with_spaces(score, header):
    assert score("in.csv", f"{header}\na,3\n", "out.csv", raw=True).startswith(header + ",")
    assert column(score("in.csv", f"{header}\na,3\n"), "Y") == [1.5]


@pytest.mark.parametrize(
    "titles",
    [
        "Report\n\n",
        "Report;\n;\n",
        "# From: a, b, c\n# On: monday\n",
        'The "X\n',
        "X\n",
        ";Values\n",
    ],
)
def test_title_rows(score, titles):
    assert column(score("in.csv", titles + "id;X\na;3\n"), "Y") == [1.5]
    assert "The header is on line" in score.printed
    written = score("in.csv", titles + "id;X\na;3\n", "out.csv", raw=True)
    assert written == titles + "id;X;Y;error\na;3;1.5;\n"


@pytest.mark.parametrize(
    ("delimiter", "cells", "values"),
    [
        (
            ";",
            ["1,5", "-5,25", "1,250", "1.234,5", "1\u00a0234,5", "1,5E3"],
            "1.5 -5.25 1.25 1234.5 1234.5 1500",
        ),
        (";", ["1.5", "1.250", "1'234.5", "0.125"], "1.5 1.25 1234.5 0.125"),
        (",", ['"1,5"', "2"], "1.5 2"),
        (
            ",",
            ['"1,234.5"', '"1,234,567"', "\u22123", "\uff11\uff12", "1.250"],
            "1234.5 1234567 -3 12 1.25",
        ),
        ("\t", ["1,5", "1.000.000"], "1.5 1000000"),
    ],
)
def test_numbers_as_people_write_them(score, delimiter, cells, values):
    rows = score("in.csv", f"id{delimiter}X\n" + "".join(f"a{delimiter}{x}\n" for x in cells))
    assert column(rows, "Y") == [float(value) / 2 for value in values.split()]


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("id;X\na;1.250\nb;2,5", ",", 1250),
        ("id;X\na;1.250\nb;2", ".", 1.25),
        ("id;X\na;1,250\nb;2", ",", 1.25),
        ('id,X\na,"1,250"\nb,2.5', ".", 1250),
        ("id;X\na;1.250\nb;2,5\nc;2.5", ".", 1.25),
    ],
)
def test_an_ambiguous_number_says_so(score, text, mark, value):
    first, second, *_ = score("in.csv", text)
    assert first["Y"] is None and "is ambiguous" in first["error"] and second["error"] is None
    assert score("in.csv", text, flags=["--decimal", mark])[0]["Y"] == value / 2


def test_words_for_a_missing_number(score):
    cells = ["NULL", "N/A", "#N/A", "n/a", "NA", " null ", "NaN", ""]
    rows = score("in.csv", "id,X\n" + "".join(f"a,{x}\n" for x in cells), "out.csv")
    assert rows[1:] == [["a", cell, "nan", ""] for cell in cells]
    assert column(score("in.csv", "id,X\na,NULL\nb,\n", model="same"), "Y") == ["NULL", ""]


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("id;X\r\n007;-5,5\r\n", "id;X;Y;error\r\n007;-5,5;-2,75;\r\n"),
        ("\ufeffsep=|\nid|X\n+49 30 1234|2", "\ufeffsep=|\nid|X|Y|error\n+49 30 1234|2|1.0|\n"),
        ('"id","X"\r"a","1"\r', '"id","X","Y","error"\r"a","1","0.5",\r'),
        ('id, X\n"a", 1\n', 'id, X, Y, error\n"a", 1, 0.5, \n'),
        ('a,,a,X,\n"1",,1.0,1,\n', 'a,,a,X,,Y,error\n"1",,1.0,1,,0.5,\n'),
        ("id\tX\n", "id\tX\tY\terror\n"),
    ],
)
def test_a_csv_is_written_in_the_dialect_that_was_read(score, given, written):
    assert score("in.csv", given, "out.csv", raw=True) == written


def test_the_suffix_changes_the_delimiter(score):
    assert score("in.tsv", "id\tX\na,b\t1\n", "out.csv", raw=True) == 'id,X,Y,error\n"a,b",1,0.5,\n'
    assert score("in.csv", "id;X\na;1,0\n", "out.tsv", raw=True).endswith("\na\t1,0\t0,5\t\n")


def test_unnamed_and_repeated_columns_get_keys(score):
    (row,) = score("in.csv", "a,,a,X,Y\n1,2,3,4,5\n")
    assert row == {"a": "1", "column_2": "2", "a_": "3", "X": "4", "Y": "5", "Y_": 2, "error": None}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding(score, encoding):
    given = "é,X\nZoë,1\n".encode(encoding)
    written = score("in.csv", given, "out.csv", flags=["--encoding", encoding], raw=True)
    assert written.encode(errors="surrogateescape") == "é,X,Y,error\nZoë,1,0.5,\n".encode(encoding)


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_only_a_formula_gets_an_apostrophe(score, name):
    formulas = [
        "=1+1",
        "@cmd",
        "-2+3",
        " +x",
        "\tx",
        "-1+cmd|' /C calc'!A0",
        "+SUM(1)",
        "-1-SUM(1)",
    ]
    plain = ["-5", "-5,3", "+49 30 1234", "+1 (555) 123-4567", "-1.234,5 €", "-3%", "-1e-5", "-"]
    cells = formulas + plain
    csv.writer(file := io.StringIO()).writerows([["X", "=head"], *([x, 1] for x in cells)])
    lines = "\n".join(json.dumps({"X": cell, "=head": 1}) for cell in cells)
    header, *rows = score(name, file.getvalue() if name == "in.csv" else lines, "out.csv", "same")
    assert header[1] == "'=head"
    assert column(rows, 0) == column(rows, 2) == [*(f"'{cell}" for cell in formulas), *plain]

"""`manta score` beside the libraries of table models."""

import io
import json

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support.pipelines import ensemble, step
from tests.support.repository import tensor
from tests.support.tables import save, version


@pytest.fixture
def pipeline(repo):
    cities = ["Paris", "Rome", np.nan, "NA", "N/A", ""]
    table = pd.DataFrame({"city": cities, "age": range(6), "in_debt": [True, False] * 3})
    columns = (OneHotEncoder(), ["city"]), (SimpleImputer(), ["age", "in_debt"])
    model = make_pipeline(make_column_transformer(*columns), Ridge())
    return save(repo, model.fit(table, [1, 2, 9, 4, -5, 20]))


def predictions(rows, output="predict"):
    assert [row["error"] for row in rows] == [None] * len(rows)
    return pytest.approx([row[output] for row in rows], rel=1e-12)


@pytest.mark.parametrize("missing", ["", "NULL", "N/A", "#N/A"])
def test_a_missing_cell_of_a_csv(score, pipeline, missing):
    text = "city,age,in_debt\nParis,3,1\n?,4,0\nRome,?,1\nRome,2,?\n?,?,?\n".replace("?", missing)
    wanted = pipeline.predict(pd.read_csv(io.StringIO(text))).tolist()
    assert wanted == predictions(score("in.csv", text, model="m"))


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_null_is_missing_and_an_empty_text_is_not(score, pipeline, name):
    rows = [
        {"city": "", "age": 1, "in_debt": None},
        {"city": None, "in_debt": True},
        {"city": "N/A"},
    ]
    content = "\n".join(map(json.dumps, rows)) if name == "in.jsonl" else pa.Table.from_pylist(rows)
    table = pd.DataFrame(rows).astype({"in_debt": float})
    assert pipeline.predict(table).tolist() == predictions(score(name, content, model="m"))


@pytest.mark.parametrize(
    ("flags", "cities"), [([], ["NA", np.nan]), (["--missing", "NA"], [np.nan, "N/A"])]
)
def test_the_words_for_missing_text(score, pipeline, flags, cities):
    rows = score("in.csv", "City,AGE,In debt\nNA,1,TRUE\nN/A,2,TRUE\n", model="m", flags=flags)
    wanted = pipeline.predict(pd.DataFrame({"city": cities, "age": [1, 2], "in_debt": True}))
    assert wanted.tolist() == predictions(rows) and "'NA' in column 'City'" in score.printed


def test_missing_text_passes_through_an_ensemble(repo, score):
    table = pd.DataFrame({"X": ["a", np.nan, ""]})
    model = save(repo, make_pipeline(OneHotEncoder(), Ridge()).fit(table, [1, 5, 9]))
    config = "max_batch_size: 8" + tensor("input", "X", "BYTES") + tensor("output", "Y", "FP64")
    ensemble(repo, "both", config, step("m", "X", {"predict": "Y"}))
    rows = score("in.csv", "X\na\n\n", model="both")
    assert model.predict(table[:2]).tolist() == predictions(rows, "Y")


@pytest.mark.parametrize(
    ("estimator", "file"),
    [(xgboost.XGBRegressor, "model.json"), (lightgbm.LGBMRegressor, "model.txt")],
)
def test_trees_take_their_features_by_name_or_as_one_list(repo, score, estimator, file):
    chance = np.random.default_rng(0)
    times = 1_700_000_000 + chance.integers(0, 5000, 200)
    table = pd.DataFrame({"time": times, "size": [np.nan, *chance.normal(size=199)]})
    model = estimator(n_estimators=5, n_jobs=1).fit(table, times % 1000 + table["size"].fillna(9))
    getattr(model, "booster_", model).save_model(version(repo) / file)
    wanted = model.predict(table).tolist()
    for text in (table.to_csv(), table.to_csv(sep=";", decimal=",")):
        assert wanted == predictions(score("in.csv", text, model="m"), "output__0")
    lists = pa.table({"input__0": table.to_numpy().tolist(), "size": range(200)})
    assert wanted == predictions(score("in.parquet", lists, model="m"), "output__0")
    assert "no column has the name of the input 'size'" in score("in.csv", "time\n1", model="m")

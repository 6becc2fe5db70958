"""No value changes on its way into a table model, or out of it."""

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.models import infer_signature
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from tritonclient.utils import InferenceServerException

from serve_app import Server
from serve_app.core.errors import LoadError
from tests.support.client import PROTOCOLS, given
from tests.support.repository import tensor
from tests.support.tables import generate, save, save_with_mlflow, version

MATRIX = np.random.default_rng(0).normal(5, 2, size=(40, 3))
CLASSES = np.int64(MATRIX[:, 0] > 5)


class Halves(BaseEstimator, RegressorMixin):
    """With its bases in this order, scikit-learn does not take it for a regressor."""

    def predict(self, rows):
        return rows[:, 0] / 2


@pytest.mark.parametrize(
    "model", [Halves(), xgboost.XGBRanker(n_estimators=3).fit(MATRIX, CLASSES, group=[40])]
)
def test_what_is_neither_classifier_nor_regressor_keeps_its_fractions(repo, serve, model):
    save(repo, model)
    got = serve().infer("m", {"input": MATRIX})["predict"]
    assert got[:, 0].tolist() == model.predict(MATRIX).tolist()


@pytest.mark.parametrize(
    ("model", "method"),
    [(LogisticRegression(), "predict_proba"), (LinearRegression(), "predict")],
)
@pytest.mark.parametrize("has_signature", [True, False])
def test_mlflows_output_signature_is_no_cast(repo, serve, model, method, has_signature):
    signature = has_signature and infer_signature(MATRIX, CLASSES)
    model.fit(MATRIX, CLASSES)
    save_with_mlflow(model, version(repo), signature=signature, pyfunc_predict_fn=method)
    client, wanted = serve(), getattr(model, method)(MATRIX).reshape(40, -1)
    assert client.infer("m", {"input": MATRIX})["predict"].tolist() == wanted.tolist()
    output = client.call("/v2/models/m")[1]["outputs"][0]
    assert (output["datatype"], output["shape"]) == ("FP64", [-1, wanted.shape[1]])


def test_a_model_that_takes_no_made_up_row_still_gives_its_own_values(repo, serve):
    class Prices(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return np.array([{"tea": 4.95}[each] for each in model_input.item])

    signature = infer_signature(pd.DataFrame({"item": ["tea"]}), np.int64([4]))
    mlflow.pyfunc.save_model(
        version(repo), python_model=Prices(), signature=signature, pip_requirements=[]
    )
    assert generate(serve(), {"item": "tea"})["predict"] == 4.95


def test_a_config_that_would_cut_the_values_is_refused(repo, serve):
    save(repo, LinearRegression().fit(MATRIX, CLASSES))
    repo.add("m", "max_batch_size: 8" + tensor("output", "predict", "INT64"))
    with pytest.raises(LoadError, match=r"'predict' is INT64, which cannot hold.*TYPE_FP64"):
        serve()


def test_probabilities_of_several_targets_stay_with_their_rows(repo, serve):
    model = save(repo, RandomForestClassifier(3).fit(MATRIX, np.int64(MATRIX > 5)))
    repo.add("m", "max_batch_size: 8" + tensor("output", "predict_proba", "FP64", [3, 2]))
    got = serve().infer("m", {"input": MATRIX[:3]})["predict_proba"]
    assert got.transpose(1, 0, 2).tolist() == np.array(model.predict_proba(MATRIX[:3])).tolist()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_step_that_writes_to_its_input(repo, serve, protocol):
    model = make_pipeline(StandardScaler(copy=False), LogisticRegression())
    save(repo, model.fit(MATRIX.copy(), CLASSES))
    got = serve().infer("m", {"input": MATRIX}, protocol)["predict_proba"]
    assert got.tolist() == model.predict_proba(MATRIX.copy()).tolist()


def cities(gap, *values):
    table = pd.DataFrame({"city": pd.Series(["Oslo", gap, *values] * 9, dtype=object)})
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    return table, model.fit(table, [1, 7, *range(2, 2 + len(values))] * 9)


@pytest.mark.parametrize("gap", [np.nan, None])
@pytest.mark.parametrize("with_mlflow", [False, True])
def test_null_is_a_missing_category(repo, serve, gap, with_mlflow):
    table, model = cities(gap, "Lima")
    if with_mlflow:
        save_with_mlflow(model, version(repo), signature=infer_signature(table))
    else:
        save(repo, model)
    client, wanted = serve(), pytest.approx(model.predict(table[:2]).tolist())
    assert generate(client, {"city": ["Oslo", None]})["predict"] == wanted
    reply = client.post("m", given("city", "BYTES", [2, 1], [["Oslo"], [None]]))[1]
    assert reply["outputs"][0]["data"] == wanted
    for missing in (b"", b"\xffmissing"):
        got = client.infer("m", {"city": np.array([b"Oslo", missing], object)})["predict"]
        assert got[:, 0].tolist() == wanted


def test_an_empty_text_that_the_model_has_learnt_is_not_missing(repo):
    table, model = cities(np.nan, "")
    save(repo, model)
    with Server(repo.path) as server:
        got = server.infer("m", {"city": ["Oslo", None, ""]})["predict"]
    assert got[:, 0].tolist() == pytest.approx(model.predict(table[:3]).tolist())


def test_a_matrix_of_text_and_numbers(repo, serve):
    rows = np.array([["a", 1], ["b", 2], [np.nan, 3]], object)
    model = save(repo, OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(rows))
    got = generate(serve(), {"input": [["a", "1"], ["b", "2"], [None, "3"]]})["transform"]
    assert got == model.transform(rows).ravel().tolist()


def test_a_missing_text_comes_out_as_null(repo, serve):
    table = pd.DataFrame({"city": ["Oslo", None]})
    save(repo, make_column_transformer(("passthrough", ["city"])).fit(table))
    repo.add("m", "max_batch_size: 8" + tensor("input", "city", "BYTES"))
    assert generate(serve(), {"city": ["Oslo", None]})["transform"] == ["Oslo", None]


@pytest.fixture
def numbers(repo, serve):
    table = pd.DataFrame({"age": [1, 2, np.nan, 4] * 9, "rooms": [1, 2, 3, 4] * 9})
    steps = make_column_transformer(
        (SimpleImputer(add_indicator=True), ["age"]), (OneHotEncoder(), ["rooms"])
    )
    return save(repo, make_pipeline(steps, LinearRegression()).fit(table, range(36))), serve()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_any_datatype_that_loses_nothing_and_a_flat_column(numbers, protocol):
    model, client = numbers
    wanted = model.predict(pd.DataFrame({"age": [1, 0], "rooms": [1, 1]})).tolist()
    for dtype in (bool, np.uint8, np.int32, np.int64, np.uint64, np.float16, np.float32, float):
        inputs = {"age": np.array([1, 0], dtype), "rooms": np.array([[1], [1]], dtype)}
        assert client.infer("m", inputs, protocol)["predict"][:, 0].tolist() == wanted
    for name, lossy in (("age", [2**53 + 1]), ("rooms", [1.5]), ("rooms", np.uint64([2**63]))):
        inputs = {"age": np.ones(1), "rooms": np.ones(1), name: np.array(lossy)}
        with pytest.raises(InferenceServerException, match=f"'{name}' is sent as .* cannot hold"):
            client.infer("m", inputs, protocol)


def test_null_is_a_missing_number(numbers):
    model, client = numbers
    wanted = model.predict(pd.DataFrame({"age": [np.nan, 1], "rooms": [2, 1]})).tolist()
    assert generate(client, {"age": [None, True], "rooms": [2.0, 1]})["predict"] == wanted
    rooms = given("rooms", "INT8", [2], [2, 1])
    assert client.post("m", given("age", "INT32", [2], [None, 1]), rooms)[1]["outputs"] == [
        {"name": "predict", "datatype": "FP64", "shape": [2, 1], "data": wanted}
    ]
    for wrong in ([None, 1.5], [None, "1"], [None, 2**31], [None], [None, {}]):
        assert client.post("m", given("age", "INT32", [2], wrong), rooms)[0] == 400


def test_nulls_in_a_large_body(repo, serve):
    rows = np.tile(np.where(MATRIX > 7, np.nan, MATRIX), (800, 1))
    model = save(repo, HistGradientBoostingRegressor(max_iter=3).fit(rows[:400], rows[:400, 0] > 5))
    body = {"input": np.where(np.isnan(rows), None, rows).tolist()}
    assert generate(serve(), body)["predict"] == model.predict(rows).tolist()


def test_a_model_that_is_no_table_takes_no_null_and_no_other_datatype(repo, serve):
    repo.constant("m", 1)
    client = serve()
    assert client.post("m", given("X", "INT32", [1], [None]))[0] == 400
    assert client.post("m", given("X", "INT16", [1], [1]))[0] == 400


def test_the_cache_tells_the_same_bytes_in_two_datatypes_apart(repo, serve):
    model = save(repo, LinearRegression().fit(MATRIX, CLASSES))
    repo.add("m", "response_cache { enable: true }")
    client = serve(cache_config=["local,size=100000"])
    for rows in (np.float32(MATRIX), np.float32(MATRIX).view(np.int32)):
        got = client.infer("m", {"input": rows})["predict"]
        assert got[:, 0].tolist() == model.predict(np.float64(rows)).tolist()


DAYS = pd.to_datetime(["2024-01-04", "2024-01-05", "2024-01-06"])


@pytest.mark.parametrize(
    ("learnt", "sent"),
    [
        (DAYS, ["2024-01-04", "2024-01-05T00:00:00", "2024-01-06 00:00:00"]),
        (DAYS.date, ["2024-01-04", "2024-01-05", "2024-01-06"]),
        (pd.cut([5, 20, 40], [0, 10, 30, 50]), ["(0, 10]", "(10, 30]", "(30, 50]"]),
        (np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3]),
        (np.array([True, False, None]), [True, False, None]),
        (np.array([1, 2, None]), [1, 2, None]),
    ],
)
def test_categories_of_other_types(repo, serve, learnt, sent):
    table = pd.DataFrame({"x": learnt})
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    save(repo, model.fit(table, [1, 5, 20]))
    assert generate(serve(), {"x": sent})["predict"] == model.predict(table).tolist()


def last_digits(table):
    return table % 1000


def filled(texts):
    return texts.fillna("nothing")


def test_a_step_after_own_code_says_nothing_of_what_is_missing_or_whole(repo, serve):
    table = pd.DataFrame({"note": ["big", None, ""], "store": [1, 2, 2**61 + 441]})
    columns = make_column_transformer(
        (make_pipeline(FunctionTransformer(filled), TfidfVectorizer()), "note"),
        (FunctionTransformer(last_digits), ["store"]),
        sparse_threshold=0,
    )
    save(repo, columns.fit(table))
    body = {"note": ["big", None, ""], "store": table.store.tolist()}
    assert generate(serve(), body)["transform"] == columns.transform(table).ravel().tolist()


def test_a_category_that_is_passed_through_to_xgboost(repo, serve):
    table = pd.DataFrame({"age": MATRIX[:, 0], "city": pd.Categorical(["Oslo", "Lima"] * 20)})
    columns = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    trees = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True)
    model = make_pipeline(columns.set_output(transform="pandas"), trees)
    save(repo, model.fit(table, [1, 9] * 20))
    assert generate(serve(), table.to_dict("list"))["predict"] == model.predict(table).tolist()


def test_an_mlflow_table_of_integers_and_floats_keeps_both(repo, serve):
    class WithIds(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return model_input.assign(score=0.5)

    signature = infer_signature(pd.DataFrame({"key": [1]}))
    mlflow.pyfunc.save_model(
        version(repo), python_model=WithIds(), signature=signature, pip_requirements=[]
    )
    reply = generate(serve(), {"key": 2**60 + 1})
    assert (reply["key"], reply["score"]) == (2**60 + 1, 0.5)


def test_null_through_an_ensemble(repo, serve):
    table, model = cities(np.nan, "Lima")
    save(repo, model)
    maps = 'input_map { key: "city" value: "x" } output_map { key: "predict" value: "y" }'
    step = f'ensemble_scheduling {{ step {{ model_name: "m" model_version: -1 {maps} }} }}'
    ends = tensor("input", "x", "BYTES") + tensor("output", "y", "FP64")
    repo.add("both", f"max_batch_size: 8 {ends} {step}")
    got = generate(serve(), {"x": ["Oslo", None]}, "both")["y"]
    assert got == model.predict(table[:2]).tolist()

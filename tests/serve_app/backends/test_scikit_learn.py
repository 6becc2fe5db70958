"""scikit-learn and MLflow models, against their own libraries."""

import importlib
import pickle
import sys

import joblib
import lightgbm
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from mlflow.models import infer_signature
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from tritonclient.utils import InferenceServerException

from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.scan import scan
from tests.support.client import background
from tests.support.repository import tensor
from tests.support.tables import save_with_mlflow, version

TABLE = pd.DataFrame(
    {
        "age": [20.0, 35, 50, np.nan, 41, 29],
        "city": ["Oslo", "Köln", "Oslo", "Lima", "Lima", "Köln"],
        "rooms": [1, 2, 3, 1, 2, 3],
        "note": ["quiet flat", "loud street", "quiet", "big garden", "garden", "street view"],
    }
)
LABELS = ["no", "yes", "yes", "no", "yes", "no"]
MATRIX = np.random.default_rng(0).normal(size=(6, 3))


def pipeline():
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), [1]),
        (OneHotEncoder(), ["rooms"]),
        (TfidfVectorizer(), "note"),
    )
    return make_pipeline(columns, RandomForestClassifier(5, random_state=0)).fit(TABLE, LABELS)


def as_inputs(table):
    return {name: np.array(table[name].to_numpy()[:, None]) for name in table}


def datatypes(client):
    return {each["name"]: each["datatype"] for each in client.call("/v2/models/m")[1]["inputs"]}


@pytest.mark.parametrize("file", ["model.joblib", "model.skops"])
def test_a_table_of_mixed_types(repo, serve, file):
    model = pipeline()
    (skops.io if file.endswith("skops") else joblib).dump(model, version(repo) / file)
    client = serve()
    assert datatypes(client) == {"age": "FP64", "city": "BYTES", "rooms": "INT64", "note": "BYTES"}
    got = client.infer("m", as_inputs(TABLE))
    assert [x.decode() for x in got["predict"].flat] == model.predict(TABLE).tolist()
    assert np.array_equal(got["predict_proba"], model.predict_proba(TABLE))
    row = {"age": 35, "city": "Köln", "rooms": 2, "note": "loud street"}
    assert client.call("/v2/models/m/generate", row)[1]["predict"] == model.predict(TABLE)[1]
    missing = TABLE.assign(city=pd.Series([np.nan] * 6, dtype=object))
    got = client.infer("m", as_inputs(TABLE.assign(city="")))["predict_proba"]
    assert np.array_equal(got, model.predict_proba(missing))


def test_a_bad_row_fails_alone(repo, serve):
    joblib.dump(pipeline(), version(repo) / "model.joblib")
    wait = "preferred_batch_size: 3 max_queue_delay_microseconds: 600000000"
    repo.add("m", f"max_batch_size: 8 dynamic_batching {{ {wait} }}")
    client = serve()
    rows = [TABLE[:1], TABLE[1:2].assign(city="Atlantis"), TABLE[2:3]]
    first, bad, last = [background(client.infer, "m", as_inputs(row)) for row in rows]
    assert first.result()["predict"].shape == last.result()["predict"].shape == (1, 1)
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*Atlantis"):
        bad.result()


@pytest.mark.parametrize(
    ("model", "rows", "method"),
    [
        (LinearRegression().fit(MATRIX, MATRIX[:, 0]), MATRIX, "predict"),
        (LinearRegression().fit(MATRIX, MATRIX[:, :2]), MATRIX, "predict"),
        (KMeans(2, random_state=0).fit(MATRIX), MATRIX, "predict"),
        (KMeans(2, random_state=0).fit(np.float32(MATRIX)), np.float32(MATRIX), "predict"),
        (StandardScaler().fit(MATRIX), MATRIX, "transform"),
        (
            make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TABLE.note, TABLE.rooms),
            TABLE.note.to_numpy(),
            "predict",
        ),
    ],
)
def test_estimators_with_one_input(repo, serve, model, rows, method):
    joblib.dump(model, version(repo) / "model.joblib")
    client = serve()
    got = client.infer("m", {"input": rows.reshape(6, -1)})[method]
    declared = client.call("/v2/models/m")[1]["outputs"][0]["shape"]
    assert method == "transform" or declared == [-1, got.shape[1]]
    np.testing.assert_allclose(got, getattr(model, method)(rows).reshape(6, -1))


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: CalibratedClassifierCV(pipeline(), cv=2), str),
        (lambda: VotingClassifier([("a", pipeline()), ("b", pipeline())]), str),
        (lambda: HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=1), "category"),
        (
            lambda: lightgbm.LGBMClassifier(n_estimators=3, min_child_samples=1, verbose=-1),
            "category",
        ),
        (lambda: xgboost.XGBClassifier(n_estimators=3, enable_categorical=True), "category"),
    ],
)
def test_text_columns_within_other_estimators(repo, serve, make, dtype):
    table = pd.concat([TABLE] * 5).replace("Köln", "Bonn").astype({"city": dtype, "note": dtype})
    model = make().fit(table, np.int64(table.city == "Oslo"))
    joblib.dump(model, version(repo) / "model.joblib")
    client = serve()
    given = as_inputs(
        table[:2].astype({"rooms": float} if datatypes(client)["rooms"] == "FP64" else {})
    )
    assert client.infer("m", given)["predict"][:, 0].tolist() == model.predict(table)[:2].tolist()


def test_categories_that_xgboost_garbles(repo, serve):
    table = TABLE[["city"]].astype("category")
    model = xgboost.XGBRegressor(n_estimators=1, enable_categorical=True).fit(table, TABLE.rooms)
    joblib.dump(model, version(repo) / "model.joblib")
    with pytest.raises(LoadError, match="not ASCII"):
        serve()


def test_a_dropped_column_is_no_input_and_a_module_may_lie_beside(repo, serve, monkeypatch):
    (version(repo) / "own_steps.py").write_text("def twice(x): return x * 2")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(version(repo))
        twice = FunctionTransformer(importlib.import_module("own_steps").twice)
        joblib.dump(
            make_column_transformer((twice, ["rooms"])).fit(TABLE), version(repo) / "model.pkl"
        )
    del sys.modules["own_steps"]
    assert serve().call("/v2/models/m/generate", {"rooms": 2, "city": "a"})[1]["transform"] == 4


def test_a_config_chooses_the_tensors(repo, serve):
    model = LogisticRegression().fit(pd.DataFrame(MATRIX, columns=list("abc")), LABELS)
    joblib.dump(model, version(repo) / "model.joblib")
    takes = "max_batch_size: 8" + tensor("input", "x", "FP32", [3])
    repo.add("m", takes + tensor("output", "decision_function", "FP32"))
    got = serve().infer("m", {"x": np.float32(MATRIX)})["decision_function"]
    np.testing.assert_allclose(got, MATRIX @ model.coef_.T + model.intercept_, atol=1e-5)
    repo.add("m", takes + tensor("output", "y", "FP32"))
    with pytest.raises(LoadError, match="none of the model's methods"):
        serve()


def test_skops_runs_foreign_code_only_when_allowed(repo, serve):
    skops.io.dump(FunctionTransformer(np.linalg.pinv).fit(MATRIX), version(repo) / "model.skops")
    with pytest.raises(LoadError, match=r"would run numpy.linalg.pinv.*trust_remote_code"):
        serve()
    repo.add("m", None, {"serve.yaml": "trust_remote_code: true"})
    assert serve().infer("m", {"input": np.eye(3)})["transform"].tolist() == np.eye(3).tolist()


@pytest.mark.parametrize(
    "content", [b"junk", b"(dp0\n.", pickle.dumps(LinearRegression())], ids=range(3)
)
def test_a_file_that_is_no_estimator(repo, serve, content):
    repo.add("m", None, {"1/model.joblib": content})
    with pytest.raises(LoadError, match=r"model.joblib (cannot be loaded|holds a )"):
        serve()


@pytest.mark.parametrize("within", ["", "model"])
def test_an_mlflow_signature_gives_the_metadata(repo, serve, within):
    model, table = pipeline(), TABLE.fillna(30)
    signature = infer_signature(table.astype({"rooms": np.int32}), model.predict(table))
    save_with_mlflow(model, version(repo) / within, signature=signature)
    client = serve()
    assert datatypes(client) == {"age": "FP64", "city": "BYTES", "rooms": "INT32", "note": "BYTES"}
    got = client.infer("m", as_inputs(table.astype({"rooms": np.int32})))["predict"]
    assert [x.decode() for x in got.flat] == model.predict(table).tolist()


def test_an_mlflow_folder_alone_whose_signature_has_no_output(serve, tmp_path):
    model, table = pipeline(), TABLE.fillna(30)
    save_with_mlflow(model, tmp_path / "churn", signature=infer_signature(table))
    got = serve(model=tmp_path / "churn").infer("churn", as_inputs(table))["predict"]
    assert [x.decode() for x in got.flat] == model.predict(table).tolist()


@pytest.mark.parametrize("has_signature", [True, False])
def test_an_mlflow_model_of_tensors(repo, serve, has_signature):
    model = LinearRegression().fit(MATRIX, MATRIX[:, 0])
    signature = has_signature and infer_signature(MATRIX, model.predict(MATRIX))
    save_with_mlflow(model, version(repo), signature=signature)
    got = serve().infer("m", {"input": MATRIX})["predict"]
    np.testing.assert_allclose(got[:, 0], model.predict(MATRIX))


def test_an_mlflow_model_of_own_code_with_parameters(repo, serve):
    class Scaled(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            share = model_input.rooms / model_input.rooms.sum() * params["total"]
            return pd.DataFrame({"share": share, "place": model_input.city.str.upper()})

    table = TABLE[["city", "rooms"]]
    signature = infer_signature(table, pd.DataFrame({"share": [0.5], "place": ["A"]}), {"total": 1})
    mlflow.pyfunc.save_model(
        version(repo), python_model=Scaled(), signature=signature, pip_requirements=["pandas"]
    )
    got = serve().infer("m", as_inputs(table[:2]), parameters={"total": 9})
    assert got["share"].tolist() == [[3], [6]] and got["place"][1, 0].decode() == "KÖLN"


def test_mlflow_requirements_give_an_environment_unless_they_are_met(repo, serve, caplog):
    def environment():
        (source,) = scan(Settings(model_repository=repo.path)).values()
        return source.environment

    save_with_mlflow(LinearRegression().fit(MATRIX, MATRIX[:, 0]), version(repo))
    assert environment() is None
    (version(repo) / "requirements.txt").write_text("scikit-learn==1.5.2\r\n")
    assert environment().origin.endswith("1/requirements.txt")
    assert serve().infer("m", {"input": MATRIX})["predict"].shape == (6, 1)
    assert "it runs on the server's packages" in caplog.text


def test_mlflows_pins_give_way_to_the_servers_needs_but_a_users_do_not(repo):
    save_with_mlflow(LinearRegression().fit(MATRIX, MATRIX[:, 0]), version(repo))
    pins = "psutil==5.9.8\nnumpy==1.23.5\nscikit-learn==1.2.2\n"
    (repo.path / "m/1/requirements.txt").write_text(pins)
    (source,) = scan(Settings(model_repository=repo.path)).values()
    assert source.environment.wanted == ["psutil", "numpy==1.*", "scikit-learn==1.2.2"]
    assert "numpy==1.23.5 is taken as numpy==1.*, since Manta needs" in source.warnings[-1]
    (repo.path / "m/serve.yaml").write_text("requirements: 1/requirements.txt")
    (error,) = scan(Settings(model_repository=repo.path)).values()
    assert "psutil==5.9.8: this clashes with the server" in str(error)

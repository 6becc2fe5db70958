"""A table model's answer depends on no other request, and on no other model."""

import shutil
import subprocess
import sys
import textwrap
from types import ModuleType

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from sklearn.decomposition import NMF
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import FunctionTransformer

from tests.support.client import background
from tests.support.tables import at_once, generate, save, version, waits_for

MATRIX = np.random.default_rng(0).uniform(0, 9, size=(40, 3))
FEATURES = """
import importlib
def scaled(rows):
    from rates.table import RATE  # Only as the model runs.
    return rows * RATE + importlib.import_module("offset").OFFSET
"""
SAVE = """
import sys, joblib, mlflow.pyfunc, mlflow.sklearn, numpy, pathlib, features
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

class ByValue(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        import features
        return features.scaled(model_input)

rows, out = numpy.array([[0.0], [1.0]]), pathlib.Path(sys.argv[1])
model = make_pipeline(FunctionTransformer(features.scaled), LinearRegression())
model.fit(rows, features.scaled(rows)[:, 0])
(out / "pickle").mkdir()
joblib.dump(model, out / "pickle/model.joblib")
more = {"code_paths": ["features.py", "offset.py", "rates"], "pip_requirements": []}
mlflow.sklearn.save_model(model, out / "flavour", serialization_format="cloudpickle", **more)
mlflow.pyfunc.save_model(out / "python_model", python_model=ByValue(), **more)
"""


def write_code(folder, rate):
    (folder / "rates").mkdir(parents=True, exist_ok=True)
    (folder / "features.py").write_text(FEATURES)
    (folder / "rates/table.py").write_text(f"RATE = {rate}")
    (folder / "offset.py").write_text(f"OFFSET = {rate / 10}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    code, models = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("saved")
    write_code(code, 1)
    subprocess.run([sys.executable, "-B", "-c", SAVE, models], cwd=code, check=True)
    return models


@pytest.mark.parametrize("kind", ["pickle", "flavour", "python_model"])
@pytest.mark.parametrize("pool", ["none", "shared"])
def test_each_model_and_version_runs_its_own_modules(repo, serve, saved, monkeypatch, kind, pool):
    def add(name, number, rate):
        folder = shutil.copytree(saved / kind, repo.path / name / str(number))
        write_code(folder if kind == "pickle" else folder / "code", rate)
        repo.add(name, None, {"serve.yaml": f"pool: {pool}"})

    def answer(name):
        return generate(client, {"input": [[10]]}, name)["predict"]

    monkeypatch.setitem(sys.modules, "features", programs := ModuleType("features"))
    write_code(repo.path.parent / "working directory", 99)
    monkeypatch.syspath_prepend(repo.path.parent / "working directory")
    add("a", 1, 2)
    add("b", 1, 3)
    client = serve(model_control_mode="explicit", load_model=["a", "b"])
    answers = [background(answer, name) for name in "ab" * 8]
    assert [each.result() for each in answers] == pytest.approx([20.2, 30.3] * 8)
    add("a", 2, 4)
    client.load("a")
    assert [answer("a"), answer("b")] == pytest.approx([40.4, 30.3])
    assert sys.modules["features"] is programs and "rates" not in sys.modules
    assert not list(repo.path.rglob("__pycache__"))
    assert not any(str(repo.path) in entry for entry in sys.path)


def test_each_request_of_a_batch_gets_its_own_parameters(repo, serve):
    class Scaled(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return model_input.x.to_numpy() * params["times"]

    signature = infer_signature(pd.DataFrame({"x": [1.0]}), np.ones(1), {"times": 1})
    mlflow.pyfunc.save_model(
        version(repo), python_model=Scaled(), signature=signature, pip_requirements=[]
    )
    repo.add("m", waits_for(3))
    replies = at_once(serve(), [{"x": 2, "times": 5}, {"x": 3}, {"x": 4, "times": 7}])
    assert [reply["predict"] for reply in replies] == [10, 3, 28]


def centred(rows):
    return rows - rows.mean()


def filled(rows):
    return np.where(np.isnan(rows), np.nanmean(rows), rows)


@pytest.mark.parametrize(
    "model", [FunctionTransformer(centred), FunctionTransformer(filled), NMF(2, random_state=0)]
)
def test_a_model_whose_rows_affect_one_another_gets_each_request_apart(repo, serve, model, caplog):
    caplog.set_level("INFO", "manta")
    save(repo, model.fit(MATRIX))
    repo.add("m", waits_for(3))
    parts = [MATRIX[:1], MATRIX[1:3]]
    replies = at_once(serve(), [{"input": part.tolist()} for part in parts])
    for reply, part in zip(replies, parts, strict=True):
        assert reply["transform"] == model.transform(part).ravel().tolist()
    assert "its answer for a row depends on the other rows" in caplog.text


def test_only_a_librarys_code_shares_batches_unasked(repo, serve):
    save(repo, FunctionTransformer(filled).fit(MATRIX), "own")
    save(repo, LinearRegression().fit(MATRIX, MATRIX[:, 0]), "plain")
    client = serve()
    assert "dynamic_batching" not in client.call("/v2/models/own/config")[1]
    assert "dynamic_batching" in client.call("/v2/models/plain/config")[1]
    assert client.server.loaded["plain", 1].backend._joins_requests


def test_a_runtime_that_another_thread_is_importing_is_waited_for(tmp_path):
    """This torch stops halfway. SciPy looks it up, to see whether an array is a tensor."""
    (tmp_path / "torch.py").write_text(
        "import __main__, time\n__main__.halfway.set()\ntime.sleep(0.5)\nclass Tensor: pass"
    )
    code = """
        import threading, numpy, serve_app.backends
        from sklearn.externals.array_api_compat import is_torch_array
        halfway = threading.Event()
        threading.Thread(target=__import__, args=["torch"]).start()
        halfway.wait()
        assert not is_torch_array(numpy.ones(1))
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, check=True)

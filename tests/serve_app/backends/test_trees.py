"""The FIL backend, against each model's own library."""

import lightgbm
import numpy as np
import pytest
import treelite
import xgboost
from sklearn.ensemble import RandomForestClassifier
from tritonclient.utils import InferenceServerException

from serve_app.core.errors import LoadError
from tests.support.repository import tensor

ROWS = np.random.default_rng(0).normal(size=(200, 5)).astype(np.float32)
CLASSES = {2: (ROWS[:, 0] + ROWS[:, 1] > 0).astype(int), 3: ROWS[:, :3].argmax(axis=1)}
ASKED = ROWS[:40].copy()
ASKED[::7, 1] = np.nan
FILES = {
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "xgboost": "xgboost.model",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}


def train(repo, kind, classes=2, file=None, **options):
    path = repo.path / "m/1" / (file or FILES[kind])
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "lightgbm":
        model = lightgbm.LGBMClassifier(n_estimators=8, verbose=-1).fit(ROWS, CLASSES[classes])
        model.booster_.save_model(path)
    elif kind == "treelite_checkpoint":
        model = RandomForestClassifier(7, random_state=0).fit(ROWS, CLASSES[classes])
        treelite.sklearn.import_model(model).serialize(path)
    else:
        model = xgboost.XGBClassifier(n_estimators=8, **options).fit(ROWS, CLASSES[classes])
        path.write_bytes(model.get_booster().save_raw("json" if "json" in kind else "ubj"))
    return model


def config(width, more="", **parameters):
    text = 'backend: "fil" max_batch_size: 32768 dynamic_batching {}'
    text += tensor("input", "input__0", "FP32", [5]) + tensor(
        "output", "output__0", "FP32", [width]
    )
    for key, value in parameters.items():
        text += f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
    return text + more


def predict(client, output="output__0"):
    return client.infer("m", {"input__0": ASKED})[output]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", FILES)
def test_classes_and_probabilities(repo, serve, kind, classes):
    model = train(repo, kind, classes)
    repo.add("m", config(1, model_type=kind, output_class="true", threshold=0.5))
    assert predict(serve()).tolist() == model.predict(ASKED)[:, None].tolist()
    repo.add("m", config(classes, model_type=kind, is_classifier="true", predict_proba="true"))
    np.testing.assert_allclose(predict(serve()), model.predict_proba(ASKED), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "file"),
    [*FILES.items(), ("xgboost_json", "model.json"), ("xgboost_ubj", "model.ubj")],
)
def test_with_no_config(repo, serve, kind, file):
    model = train(repo, kind, 3, file)
    np.testing.assert_allclose(predict(serve()), model.predict_proba(ASKED), atol=1e-6)


def test_a_threshold_a_gpu_and_old_parameters(repo, serve, caplog):
    model = train(repo, "xgboost_json")
    train(repo, "lightgbm")  # The type decides between the files.
    old = {"algo": "ALGO_AUTO", "storage_type": "AUTO", "output_class": "true", "threshold": 0.9}
    repo.add("m", config(1, "instance_group { kind: KIND_GPU }", model_type="xgboost_json", **old))
    assert (predict(serve())[:, 0] == (model.predict_proba(ASKED)[:, 1] > 0.9)).all()
    assert all(f"{x} has no effect" in caplog.text for x in ("KIND_GPU", "parameters['algo']"))


def test_probabilities_of_a_model_that_was_trained_for_classes(repo, serve):
    model = train(repo, "xgboost_json", 3, objective="multi:softmax")
    repo.add("m", config(3, is_classifier="true", predict_proba="true"))
    np.testing.assert_allclose(predict(serve()), model.predict_proba(ASKED), atol=1e-6)
    repo.add("m", config(1, is_classifier="true"))
    assert predict(serve())[:, 0].tolist() == model.predict(ASKED).tolist()


def test_zero_as_missing_is_refused_in_a_file_of_any_name(repo, serve):
    model = lightgbm.LGBMRegressor(n_estimators=8, zero_as_missing=True, verbose=-1)
    repo.add("m", None, {"1/xgboost.model": model.fit(ROWS, ROWS[:, 0]).booster_.model_to_string()})
    with pytest.raises(LoadError, match="zero_as_missing"):
        serve()


def test_a_regressor(repo, serve):
    model = xgboost.XGBRegressor(n_estimators=8).fit(ROWS, ROWS[:, 0] * 3)
    repo.add("m", config(1, is_classifier="false"), {"1/xgboost.json": ""})
    model.save_model(repo.path / "m/1/xgboost.json")
    client = serve()
    np.testing.assert_allclose(predict(client)[:, 0], model.predict(ASKED), atol=1e-5)
    with pytest.raises(InferenceServerException, match="expects"):
        client.infer("m", {"input__0": ASKED[:, :4]})


@pytest.mark.parametrize("kind", ["xgboost_json", "lightgbm"])
def test_shapley_values_add_up_to_the_margin(repo, serve, kind):
    train(repo, kind)
    repo.add("m", config(1, tensor("output", "treeshap_output", "FP32", [6]), model_type=kind))
    client = serve()
    margins = predict(client, "treeshap_output").sum(axis=1)
    np.testing.assert_allclose(1 / (1 + np.exp(-margins)), predict(client)[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (config(1, model_type="catboost"), "model_type is 'catboost'"),
        (config(1, threshold="high"), "threshold must be a number"),
        (config(5), r"has dims \[5\], but the model gives 1"),
        (config(1).replace("input__0", "x"), "named 'input__0'"),
        (config(1).replace("[5]", "[3]"), "the model needs 5"),
        (
            config(1, 'default_model_filename: "junk"', model_type="lightgbm"),
            "cannot load .* as lightgbm",
        ),
    ],
)
def test_a_wrong_config(repo, serve, text, says):
    train(repo, "xgboost_json")
    repo.add("m", text, {"1/junk": "junk"})
    with pytest.raises(LoadError, match=says):
        serve()

"""AMD Inference Server's model folders."""

import numpy as np
import pytest

from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.repository.checking import check
from serve_app.repository.source import read_model
from serve_app.storage.folder import LocalFolder
from tests.support.amd import TOML, add_double
from tests.support.repository import io

PBTXT = """\
name: "double"
platform: "onnx_onnxv1"
inputs [{ name: "x" datatype: "FP32" shape: [2, 3] }]
outputs [{ name: "y" datatype: "FP32" shape: [2, 3] }]
"""
STAGE = "[[models]]\n" + TOML.replace("[[", "[[models.")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def read(folder, **settings):
    return read_model(LocalFolder(str(folder)), Settings(model_repository=".", **settings))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"files": {"config.toml": "\ufeff" + TOML.replace("\n", "\r\n"), "1/notes.txt": ""}},
        {"files": {"mine.toml": TOML, "pyproject.toml": "[project]"}, "at": "1/weights"},
        {"files": {"config.toml": STAGE}},
        {"files": {"config.pbtxt": PBTXT}},
        {"files": {"mine.pbtxt": PBTXT}},
        {"files": {"config.toml": TOML, "config.pbtxt": PBTXT.replace("onnx_onnxv1", "other")}},
        {"files": {"double/config.toml": TOML}, "at": "double/1/m.onnx"},
        {"shape": (1, 2, 3)},
        {"shape": (2, 3)},
        {"shape": ("N", 3, 2)},
    ],
)
def test_a_request_is_one_sample(repo, serve, layout):
    add_double(repo, **layout)
    ((_, source),) = check([str(repo.path)], Settings(model_repository="."))
    assert source.warnings == []
    assert serve().infer("double", {"x": X})["y"].tolist() == (2 * X).tolist()


@pytest.mark.parametrize("within", ["", "double/"])
@pytest.mark.parametrize("joint", ["", 'id = "between"\n'])
def test_a_chain_is_an_ensemble(repo, serve, within, joint):
    second = STAGE.replace('"double"', '"again"').replace('name = "x"', joint + 'name = "x"')
    add_double(repo, {f"{within}config.toml": STAGE + joint + second}, at=f"{within}1/m.onnx")
    checked = dict(check([str(repo.path)], Settings(model_repository=".")))
    assert [each.warnings for each in checked.values()] == [[], [], []]
    client = serve(model_control_mode="explicit")
    client.load("double")
    assert client.infer("double", {"x": X})["y"].tolist() == (4 * X).tolist()
    assert client.index("double.again") == ["1 READY"]


@pytest.mark.parametrize("text", [TOML, STAGE + STAGE.replace('"double"', '"again"')])
def test_check_takes_one_models_folder(repo, text):
    folder = add_double(repo, {"config.toml": text}, at="1/m.onnx")
    assert dict(check([str(folder)], Settings(model_repository=".")))["double"].versions == [1]


def test_what_is_not_acted_on_is_named(repo):
    text = "batch = 4\n" + TOML.replace('"x"', '"input"') + "layout = 1"
    folder = add_double(repo, {"config.toml": text, "2/other.onnx": ""})
    source = read(folder, disable_auto_complete_config=True)
    assert source.versions == [1] and source.config.input[0].name == "x"
    assert [each.partition("config.toml: ")[2] for each in source.warnings] == [
        "batch has no effect in Manta",
        "outputs.layout has no effect in Manta",
        "of versions [1, 2] only 1 is served; others need config.pbtxt",
        "input 'input' is served as 'x', as the model has it",
    ]


def test_torchscript_gets_its_image_with_the_channels_first(repo):
    text = TOML.replace("onnx_onnxv1", "pytorch_torchscript").replace("2, 3", "224, 224, 3", 1)
    config = read(repo.add("double", None, {"config.toml": text, "1/net.pt": ""})).config
    assert (config.backend, config.default_model_filename) == ("pytorch", "net.pt")
    assert config.input[0].reshape.shape == [1, 3, 224, 224]
    assert config.output[0].reshape.shape == [1, 2, 3]


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"config.toml": TOML.replace("onnx_onnxv1", "vitis_xmodel")}, "toml:2: .*'vitis_xmodel'"),
        ({"config.toml": TOML.replace('"double"', '"other"')}, "toml:1: .*differs"),
        ({"config.toml": TOML.replace('"x"', "x")}, "toml:5:8: Invalid value"),
        ({"config.toml": TOML.replace("Fp32", "float")}, "toml:11: output 'y' has datatype"),
        ({"config.toml": TOML.replace("[2, 3]", '[2, "3"]', 1)}, "toml:7: Expected `int`"),
        ({"config.toml": TOML.replace('name = "y"', "")}, "toml:9: .*`name`"),
        ({"config.toml": TOML.encode("utf-16")}, "toml: this is not UTF-8"),
        ({"config.toml": 'id = "../m"\n' + TOML}, "toml:1: id '../m' is not a file"),
        ({"config.toml": TOML, "1/b.onnx": ""}, "must hold one .onnx file"),
        ({"a.toml": TOML, "b.toml": TOML}, "name one config.toml"),
        ({"config.toml": STAGE + STAGE.replace("onnx_onnxv1", "amdinfer_cpp")}, ":16: .*C\\+\\+"),
        ({"config.toml": STAGE + STAGE}, "two models named 'double'"),
        ({"config.pbtxt": PBTXT + "batch: 1"}, "pbtxt:5:1: .*batch"),
        ({"config.pbtxt": io().replace("data_type", "datatype")}, "ModelInput.*datatype"),
    ],
)
def test_a_fault_has_its_place(repo, files, fault):
    with pytest.raises(LoadError, match=fault):
        read(add_double(repo, files))


@pytest.mark.parametrize("config", [io(), None])
def test_a_triton_model_keeps_its_own_toml(repo, config):
    folder = repo.each("m", config, files={"config.toml": 'platform = "linux"'})
    assert read(folder).config.backend == "python"

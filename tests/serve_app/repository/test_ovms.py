import json
import pickle
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serve_app.config.settings import Settings
from serve_app.control.polling import period_s
from serve_app.core.errors import LoadError
from serve_app.repository.checking import check
from serve_app.repository.scan import scan
from serve_app.repository.support import ignored_settings
from tests.support.client import PROTOCOLS, background, given, until
from tests.support.openvino import Ovms, encoded, files, needs_openvino, save, save_onnx

X = {"X": np.float32([[1, -2]])}


@pytest.fixture
def ovms(tmp_path):
    return Ovms(tmp_path / "ovms")


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("serve_app.control.polling._FOLLOWING_PERIOD_S", 0.03)


@pytest.fixture
def without_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    for name in [name for name in sys.modules if name.startswith("serve_app.backends.openvino.")]:
        monkeypatch.delitem(sys.modules, name)


def checked(config):
    return dict(check([str(config)], Settings(model_repository=".")))


def versions(client, name):
    return client.call(f"/v2/models/{name}")[1].get("versions")


@needs_openvino
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_repository_is_served_as_it_is(ovms, serve, protocol):
    save(ovms.folder / "nets/face/1/old.xml", [1, 3, 4, 4], build=lambda ops, x: ops.abs(x))
    save(ovms.folder / "nets/face/2/face-0001.xml", [1, 3, 4, 4])
    save_onnx(ovms.folder / "nets/face/3/exported.onnx", [1, 3, 4, 4])
    for version in (2, 3):
        mapping = {"inputs": {"X": "image"}, "outputs": {"Y": f"scores{version}"}}
        file = ovms.folder / f"nets/face/{version}/mapping_config.json"
        file.write_text(json.dumps(mapping), "utf-8-sig")
    keys = {
        "base_path": "./nets/face/",
        "model_version_policy": {"latest": {"num_versions": "2"}},
        "layout": {"image": "nhwc:nchw"},
        "shape": "(1, 2, 2, 3)",
        "nireq": "3",
        "target_device": "CPU",
        "plugin_config": {"CPU_THROUGHPUT_STREAMS": "1", "CPU_BIND_THREAD": "NO"},
    }
    config = ovms.write(encoding="utf-8-sig", detector=keys)
    client = serve(ovms_config=config, model_repository=[], disable_auto_complete_config=True)
    with client.triton("http") as triton:
        metadata = triton.get_model_metadata("detector")
        assert triton.get_model_config("detector")["instance_group"][0]["count"] == 3
    assert metadata["versions"] == ["2", "3"]
    assert metadata["inputs"] == [{"name": "image", "datatype": "FP32", "shape": [1, 2, 2, 3]}]
    x = np.arange(12, dtype=np.float32).reshape(1, 2, 2, 3)
    png = np.array([encoded(x[0, ..., ::-1])], object)
    for version, sent in (("2", x), ("3", x), ("2", png), ("3", png)):
        answer = client.infer("detector", {"image": sent}, protocol, model_version=version)
        assert np.array_equal(answer[f"scores{version}"], -x.transpose(0, 3, 1, 2))


@needs_openvino
@pytest.mark.parametrize(
    ("keys", "shown", "taken", "refused"),
    [
        ({}, [1, 2], [(1, 2)], [(2, 2)]),
        ({"batch_size": 3}, [3, 2], [(3, 2)], [(1, 2)]),
        ({"batch_size": "auto"}, [-1, 2], [(1, 2), (9, 2)], [(1, 3)]),
        ({"batch_size": "2:3"}, [-1, 2], [(2, 2), (3, 2)], [(1, 2), (4, 2)]),
        ({"batch_size": "5", "layout": "CN"}, [1, 5], [(1, 5)], [(5, 2)]),
        ({"shape": "auto", "batch_size": 7}, [-1, -1], [(1, 2), (3, 5), (4, 1), (3, 5)], [(2,)]),
        ({"shape": {"X": "(-1,2:4)"}}, [-1, -1], [(7, 2), (1, 4)], [(1, 1), (1, 5)]),
        ({"shape": '{"X": [2, 3]}'}, [2, 3], [(2, 3)], [(1, 2)]),
    ],
)
def test_shapes(ovms, serve, keys, shown, taken, refused):
    save(ovms.folder / "m/1/a.xml", layout="" if "layout" in keys else "NC")
    client = serve(ovms_config=ovms.write(m=keys))
    assert client.call("/v2/models/m")[1]["inputs"][0]["shape"] == shown
    for shape in refused:
        assert client.post("m", given("X", "FP32", shape, np.ones(shape).tolist()))[0] == 400
    for shape in taken:
        x = np.ones(shape, np.float32)
        assert np.array_equal(client.infer("m", {"X": x})["Y"], -x)


@needs_openvino
def test_auto_refuses_a_shape_that_the_model_cannot_have(ovms, serve):
    product = lambda ops, x: ops.matmul(x, np.ones((2, 1), np.float32), False, False)  # noqa: E731
    save(ovms.folder / "m/1/a.xml", build=product)
    client = serve(ovms_config=ovms.write(m={"shape": "auto"}))
    status, body = client.post("m", given("X", "FP32", [1, 3], [1, 2, 3]))
    assert status == 400 and "the model cannot take {'X': [1, 3]}" in body["error"]
    assert client.infer("m", {"X": np.ones((2, 2), np.float32)})["Y"].tolist() == [[2], [2]]


def test_changes_are_followed_but_not_those_of_a_triton_repository(ovms, repo, serve, quick):
    save_onnx(ovms.folder / "m/1/a.onnx")
    repo.constant("triton", 1)
    client = serve(ovms_config=ovms.write(m={}))
    repo.constant("triton", 2, versions=[2])
    repo.constant("late", 1)
    save_onnx(ovms.folder / "m/2/b.onnx", op="Abs")
    until(lambda: versions(client, "m") == ["2"])
    assert client.infer("m", X)["Y"].tolist() == [[1, 2]]
    ovms.write(m={"model_version_policy": {"all": {}}}, other={"base_path": "m"})
    until(lambda: versions(client, "m") == ["1", "2"] and versions(client, "other"))
    ovms.config.write_text("{")
    assert client.call("/v2/repository/index", b"")[0] == 503 and client.is_ready()
    ovms.write(other={"base_path": "m"})
    until(lambda: not versions(client, "m"))
    assert (versions(client, "triton"), versions(client, "late")) == (["1"], None)


@pytest.mark.parametrize(("given", "period"), [(None, 1), (5, 5), (0, 0), (-1, 0)])
def test_the_period_can_be_set_in_any_mode(given, period):
    settings = Settings(ovms_config="config.json", repository_poll_secs=given)
    assert (period_s(settings), list(ignored_settings(settings))) == (period, [])


@needs_openvino
def test_base_path_may_be_a_file_or_absent(ovms, serve, quick, tmp_path):
    save(ovms.folder / "files/a.xml")
    save_onnx(ovms.folder / "files/a.onnx", op="Abs")
    save_onnx(ovms.folder / "1/b.onnx", op="Relu")
    paths = {"ir": "files/a.xml", "onnx": "files/a.onnx", "here": None}
    config = ovms.write(**{name: {"base_path": path} for name, path in paths.items()})
    client = serve(ovms_config=config, model_cache_directory=tmp_path / "cache")
    answers = [client.infer(name, X, model_version="1")["Y"].tolist() for name in paths]
    assert answers == [[[-1, 2]], [[1, 2]], [[1, 0]]]
    save_onnx(ovms.folder / "files/a.onnx", op="Identity")
    until(lambda: client.infer("onnx", X)["Y"].tolist() == [[1, -2]])


@needs_openvino
def test_a_mapping_of_no_tensor_is_warned_of(ovms, serve, caplog):
    save(ovms.folder / "m/1/a.xml")
    mapping = '{\r\n"inputs": {"gone": "image", "X": ""},\r\n"outputs": {"Y": "été"}\r\n}\r\n'
    (ovms.folder / "m/1/mapping_config.json").write_bytes(mapping.encode("utf-16"))
    assert serve(ovms_config=ovms.write(m={})).infer("m", X)["été"].tolist() == [[-1, 2]]
    assert "m: it has no input 'gone' to rename, only ['X']" in caplog.text


def test_a_missing_runtime_is_named_with_its_remedy(repo, serve, without_openvino):
    repo.add("m", files={"1/model.xml": ""})
    assert checked(repo.path)["m"].warnings[0].endswith("pip install openvino")
    with pytest.raises(LoadError, match="pip install openvino"):
        serve()


def test_explicit_mode_follows_only_what_is_loaded(ovms, serve, quick):
    save_onnx(ovms.folder / "m/1/a.onnx")
    config = ovms.write(m={}, idle={"base_path": "m"})
    client = serve(ovms_config=config, model_control_mode="explicit")
    client.load("m")
    save_onnx(ovms.folder / "m/2/a.onnx")
    until(lambda: versions(client, "m") == ["2"])
    assert not versions(client, "idle")


def test_onnx_needs_no_openvino_unless_a_setting_does(ovms, serve, without_openvino):
    save_onnx(ovms.folder / "m/1/a.onnx", ["n", 1, 1, 3])
    config = ovms.write(m={"nireq": 1, "target_device": "CPU"})
    client = serve(ovms_config=config)
    y = client.infer("m", files(*[encoded([[[1, 2, 3]] * 2])] * 9))["Y"]
    assert y.tolist() == [[[[-3, -2, -1]]]] * 9
    ovms.write(m={"batch_size": 2})
    assert "needs OpenVINO for its batch_size" in checked(config)["m"].warnings[0]
    with pytest.raises(LoadError, match="pip install"):
        serve(ovms_config=config)


def test_what_is_not_served_is_named_and_spares_the_rest(ovms, serve):
    save_onnx(ovms.folder / "m/1/a.onnx")
    (ovms.folder / "empty/1").mkdir(parents=True)
    sections = {
        "pipeline_config_list": [{"name": "dag"}],
        "mediapipe_config_list": [],
        "custom_node_library_config_list": [{"name": "lib"}],
    }
    config = ovms.write(sections, m={}, empty={})
    client = serve(ovms_config=config, exit_on_error=False)
    assert client.infer("m", X)["Y"].tolist() == [[-1, 2]]
    rows = client.call("/v2/repository/index", b"")[1]
    assert {row["name"]: row["reason"] for row in rows if row.get("reason")} == {
        "dag": "config.json: Manta does not serve pipeline_config_list",
        "custom_node_library_config_list": (
            "config.json: Manta does not serve custom_node_library_config_list"
        ),
        "empty": "empty/1 has no file ending in .xml, .onnx, .pdmodel, .pb, .tflite",
    }


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"shap": "auto"}, "unknown setting 'shap'; did you mean 'shape'"),
        ({"shape": "1,2"}, "shape: '1,2' is neither auto nor a shape"),
        ({"shape": {"X": "(1,9:2)"}}, "shape.X: '9:2' is not a size"),
        ({"batch_size": 1.5}, "batch_size: 1.5 is not a size"),
        ({"layout": 4}, "layout: 4 is not a layout"),
        ({"nireq": -1}, "nireq: Input should be greater"),
        ({"plugin_config": "{oops"}, "plugin_config: Expecting property name"),
        ({"graph_path": "g.pbtxt"}, "does not serve a model with graph_path"),
        ({"base_path": "config.json"}, "neither a folder nor a file ending in .xml"),
        ({"stateful": True}, "does not serve a model with stateful"),
        ({"model_version_policy": {"specific": {"versions": [7]}}}, "selects none"),
        ({"base_path": "absent"}, "absent cannot be read: No such file"),
        ({"base_path": "m/1"}, "has no version"),
        ({"base_path": "azure://box/m"}, "as://ACCOUNT"),
        ({"name": "a/b"}, "a name cannot hold a /"),
    ],
)
def test_check_finds_a_wrong_entry(ovms, keys, cause):
    save_onnx(ovms.folder / "m/1/a.onnx")
    found = checked(ovms.write(good={"base_path": "m"}, m=keys))
    assert found.pop("good").versions == [1]
    assert cause in str(found.popitem()[1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\r\n"model_config_list": [,]}', "config.json:2:23: invalid JSON: Expecting value"),
        ("[]", "not a JSON object"),
        ('{"model_config_list": [], "other_list": []}', "unknown setting 'other_list'"),
        ('{"model_config_list": [{"config": {}}]}', "model_config_list.0 needs a name"),
        ('{"model_config_list": []}', "lists no model"),
    ],
)
def test_check_finds_a_wrong_file(ovms, text, cause):
    ovms.config.write_text(text)
    assert cause in str(checked(ovms.config)[str(ovms.config)])


def test_a_key_with_no_effect_is_warned_of(ovms):
    save_onnx(ovms.folder / "m/1/a.onnx")
    keys = {"allow_cache": True, "shape": "auto", "batch_size": 2, "nireq": 999}
    config = ovms.write({"monitoring": {"metrics": {}}}, "utf-16", m=keys)
    said = " ".join(checked(config)["m"].warnings)
    assert all(key in said for key in ("monitoring", "allow_cache", "batch_size has", "nireq"))


def test_a_folder_travels_without_the_config_file(ovms, tmp_path):
    save_onnx(tmp_path / "elsewhere/1/a.onnx")
    config = ovms.write(m={"base_path": "../elsewhere"})
    sent = pickle.dumps(scan(Settings(ovms_config=config)).popitem()[1])
    shutil.rmtree(ovms.folder)
    source = pickle.loads(sent)
    source.folder.adapt(source.config, 1)
    assert (
        source.folder.localize(tmp_path, 1) / "1" / source.config.default_model_filename
    ).exists()


def serve_images(ovms, serve, shape, keys=(), **model):
    save(ovms.folder / "m/1/a.xml", shape, build=lambda ops, x: ops.concat([x], 0), **model)
    return serve(ovms_config=ovms.write(m=dict(keys)))


@needs_openvino
def test_images_are_resized_without_blur_to_the_nearest_size_in_range(ovms, serve):
    client = serve_images(ovms, serve, [1, 1, 1, 1], {"shape": "(-1,1,2:4,1)"})

    def row(*values):
        return client.infer("m", files(encoded([values])))["Y"].ravel().tolist()

    assert row(1, 2, 3) == [1, 2, 3]
    assert row(9) == [9, 9]
    assert row(*[0, 1, 2, 90] * 4) == [1.5] * 4


@needs_openvino
def test_images_of_any_kind_and_size_share_a_request(ovms, serve):
    client = serve_images(ovms, serve, [3, 4, 4, 3], kind="u8")
    red = np.full((9, 30, 3), [255, 0, 0])
    sent = files(encoded(red, "JPEG"), encoded(red[:2], mode="P"), encoded(red, "JPEG", "CMYK"))
    assert np.allclose(client.infer("m", sent)["Y"], [0, 0, 255], atol=2)


def test_a_lone_image_may_follow_the_json_without_a_size(ovms, serve):
    save_onnx(ovms.folder / "m/1/a.onnx", [1, 1, 1, 3])
    head = b'{"inputs": [{"name": "X", "shape": [1], "datatype": "BYTES"}]}'
    headers = {"Inference-Header-Content-Length": str(len(head))}
    client = serve(ovms_config=ovms.write(m={}))
    status, body = client.call("/v2/models/m/infer", head + encoded([[[1, 2, 3]]]), headers)
    assert (status, body["outputs"][0]["data"]) == (200, [-3, -2, -1])


def claiming(width, height):
    """A PNG whose header is all that is large."""
    file, header = (
        encoded([[[0, 0, 0]]]),
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
    )
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@needs_openvino
def test_a_bad_image_fails_alone(ovms, serve):
    client = serve_images(ovms, serve, [-1, -1, -1, 3])
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3))
    good = encoded(noise)
    for sent, cause in [
        (files(good, b""), "image 1 of input 'X' is neither a JPEG nor a PNG"),
        (files(encoded(noise, "BMP")), "neither a JPEG nor a PNG"),
        (files(good[:900]), "cannot be decoded"),
        (files(encoded(noise, mode="L")), "has 1 channel, but"),
        (files(encoded(noise, mode="RGBA")), "has 4 channels, but"),
        (files(good, encoded(noise[1:])), "differs in size from the first"),
        (files(claiming(9000, 9000)), "over the limit"),
        (files(claiming(5000, 5000)), "over the limit"),
        (files(claiming(10**6, 10**6)), "over the limit"),
        (files([good]), r"its shape must be \[N\]"),
        (files(), r"its shape must be \[N\]"),
        (files(*[b""] * 2_000_001), "more than 2000000 strings"),
    ]:
        beside = background(client.infer, "m", files(good))
        with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{cause}"):
            client.infer("m", sent)
        assert np.array_equal(beside.result()["Y"][0], noise[..., ::-1])


@needs_openvino
@pytest.mark.parametrize("layout", ["NCHW", ""])
def test_an_image_for_a_channels_first_input_gets_the_remedy(ovms, serve, layout):
    client = serve_images(ovms, serve, [1, 3, 8, 8], layout=layout)
    with pytest.raises(InferenceServerException, match="set the layout NHWC:NCHW"):
        client.infer("m", files(encoded(np.zeros((8, 8, 3)))))

"""Small models for OpenVINO, and the repositories of its model server."""

import importlib.util
import io
import json

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image

needs_openvino = pytest.mark.skipif(
    importlib.util.find_spec("openvino") is None, reason="the openvino extra is not installed"
)


def runtime():
    from serve_app.backends.openvino.runtime import ov

    return ov


def save(file, shape=(1, 2), layout="", build=lambda ops, x: ops.negative(x), kind="f32"):
    """A model from X to Y, as an .xml and a .bin."""
    ov = runtime()
    x = ov.opset13.parameter(ov.PartialShape(list(shape)), getattr(ov.Type, kind), name="X")
    y = build(ov.opset13, x)
    y.output(0).set_names({"Y"})
    model = ov.Model([y], [x])
    for port in (model.input(), model.output()) if layout else ():
        ov.layout_helpers.set_layout(port, ov.Layout(layout))
    file.parent.mkdir(parents=True, exist_ok=True)
    ov.save_model(model, file, compress_to_fp16=False)


def save_onnx(file, shape=("n", 2), op="Neg"):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "XY")
    graph = helper.make_graph([helper.make_node(op, ["X"], ["Y"])], "g", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(model.SerializeToString())


class Ovms:
    """`config.json`, with each model's folder beside it."""

    def __init__(self, folder):
        self.folder, self.config = folder, folder / "config.json"
        folder.mkdir()

    def write(self, sections=(), encoding="utf-8", **models):
        entries = [{"name": name, "base_path": name} | keys for name, keys in models.items()]
        content = {"model_config_list": [{"config": entry} for entry in entries], **dict(sections)}
        self.config.write_text(json.dumps(content, indent=2), encoding, newline="\r\n")
        return self.config


def encoded(pixels, kind="PNG", mode=None):
    image, file = Image.fromarray(np.asarray(pixels, np.uint8)), io.BytesIO()
    (image.convert(mode) if mode else image).save(file, kind)
    return file.getvalue()


def files(*images):
    return {"X": np.array(images, object)}

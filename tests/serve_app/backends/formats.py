"""One small model in every format: Y = relu(X @ W), and Z = 2 X.

A format's `write` saves it at a path, and gives a function that runs it in the runtime alone.
"""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch._inductor.config
from onnx import helper

from tests.serve_app.backends.configs import HAS_GPU

W = np.random.default_rng(0).standard_normal((3, 2), np.float32)
MOST_ROWS = 8


def onnx_model():
    nodes = [
        helper.make_node("MatMul", ["X", "W"], ["P"]),
        helper.make_node("Relu", ["P"], ["Y"]),
        helper.make_node("Add", ["X", "X"], ["Z"]),
    ]
    x, y, z = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", size])
        for name, size in (("X", 3), ("Y", 2), ("Z", 3))
    )
    graph = helper.make_graph(nodes, "m", [x], [y, z], [onnx.numpy_helper.from_array(W, "W")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def write_onnx(file):
    file.write_bytes(onnx_model())
    session = ort.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda x: session.run(["Y", "Z"], {"X": x})


def openvino_or_skip():
    return pytest.importorskip("serve_app.backends.openvino.runtime").ov


def write_openvino(file):
    ov = openvino_or_skip()
    ov.save_model(ov.Core().read_model(onnx_model()), file, compress_to_fp16=False)
    compiled = ov.Core().compile_model(file, "CPU")
    return lambda x: [compiled(x)[name] for name in "YZ"]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.from_numpy(W))

    def forward(self, x):
        return (x @ self.w).relu(), x + x


def _through(module):
    return lambda x: [y.numpy() for y in module(torch.from_numpy(x))]


def _exported():
    rows = torch.export.Dim("rows", min=1, max=MOST_ROWS)
    return torch.export.export(Net(), (torch.ones(2, 3),), dynamic_shapes=[{0: rows}])


def write_torchscript(file):
    torch.jit.save(torch.jit.script(Net()), file)
    return _through(torch.jit.load(file))


def write_exported(file):
    torch.export.save(_exported(), file)
    return _through(torch.export.load(file).module())


@functools.cache
def _compiled():
    """Compiled once, because that is slow. Probing the CPU and precompiling would triple it."""
    options = {"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False}
    options["aot_inductor.compile_wrapper_opt_level"] = "O0"
    with tempfile.TemporaryDirectory() as folder, torch._inductor.config.patch(options):
        file = f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(_exported(), package_path=file)
        return Path(file).read_bytes()


def write_aoti(file):
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    file.write_bytes(_compiled())
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        return _through(torch._inductor.aoti_load_package(str(file)))


def write_saved_model(file):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.w = tf.Variable(W)
    module.run = tf.function(
        lambda X: {"Y": tf.nn.relu(X @ module.w), "Z": X + X},
        input_signature=[tf.TensorSpec([None, 3], name="X")],
        autograph=False,
    )
    tf.saved_model.save(module, str(file), signatures=module.run)
    loaded = tf.saved_model.load(str(file))
    return lambda x: [loaded.signatures["serving_default"](X=x)[name].numpy() for name in "YZ"]


def write_graph_def(file):
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 3], "X")
        outputs = [tf.nn.relu(x @ W, "Y"), tf.add(x, x, "Z")]
    file.write_bytes(graph.as_graph_def().SerializeToString())
    return lambda given: tf.compat.v1.Session(graph=graph).run(outputs, {x: given})


def build_plan(model, *profiles):
    """From ONNX. A profile gives the least, best and most shapes of the input X."""
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    trt = pytest.importorskip("tensorrt")
    from serve_app.backends.tensorrt.engine import LOG

    builder = trt.Builder(LOG)
    network, config = builder.create_network(), builder.create_builder_config()
    parser = trt.OnnxParser(network, LOG)
    assert parser.parse(model)
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        profile.set_shape("X", *shapes)
        config.add_optimization_profile(profile)
    return bytes(builder.build_serialized_network(network, config))


def write_plan(file):
    file.write_bytes(build_plan(onnx_model(), [(1, 3), (2, 3), (MOST_ROWS, 3)]))
    import tensorrt as trt
    from cuda.bindings import runtime as cuda

    from serve_app.backends.tensorrt.engine import LOG

    def run(x):
        runtime = trt.Runtime(LOG)
        engine = runtime.deserialize_cuda_engine(file.read_bytes())
        context = engine.create_execution_context()
        context.set_input_shape("X", x.shape)
        arrays = {"X": x, "Y": np.empty((len(x), 2), np.float32), "Z": np.empty_like(x)}
        memory = {name: cuda.cudaMalloc(array.nbytes)[1] for name, array in arrays.items()}
        either_way = cuda.cudaMemcpyKind.cudaMemcpyDefault
        cuda.cudaMemcpy(memory["X"], x.ctypes.data, x.nbytes, either_way)
        assert context.execute_v2([memory[name] for name in engine])
        for name, array in arrays.items():
            cuda.cudaMemcpy(array.ctypes.data, memory[name], array.nbytes, either_way)
            cuda.cudaFree(memory[name])
        return [arrays[name] for name in "YZ"]

    return run


class Format(NamedTuple):
    backend: str
    file: str
    write: Callable
    completed: tuple[str, ...] | None = ("X", "Y", "Z")
    """The names that it gets with no config; None if it needs one."""
    kind: str = "CPU"


FORMATS = {
    "onnx": Format("onnxruntime", "model.onnx", write_onnx),
    "openvino": Format("openvino", "model.xml", write_openvino),
    "torchscript": Format("pytorch", "model.pt", write_torchscript, None),
    "export": Format(
        "pytorch", "model.pt2", write_exported, ("INPUT__0", "OUTPUT__0", "OUTPUT__1")
    ),
    "aoti": Format("pytorch", "model.pt2", write_aoti, None),
    "savedmodel": Format("tensorflow", "model.savedmodel", write_saved_model),
    "graphdef": Format("tensorflow", "model.graphdef", write_graph_def, None),
    "plan": Format("tensorrt", "model.plan", write_plan, kind="GPU"),
}


def add(repo, name, config=None):
    """Add the model `m` in a format, and give the function that runs it in the runtime alone."""
    folder = repo.add("m", config) / "1"
    folder.mkdir(parents=True)
    return FORMATS[name].write(folder / FORMATS[name].file)

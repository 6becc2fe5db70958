"""Model repositories for tests."""

import textwrap
from pathlib import Path

import onnx
from onnx import helper

from serve_app.core.tensors import DTYPES

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"

PREAMBLE = """\
import asyncio, json, os, pathlib, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

def get(request, name="X"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def reply(**arrays):
    return pb.InferenceResponse([pb.Tensor(k, np.asarray(v)) for k, v in arrays.items()])

def text(value):
    return np.array([json.dumps(value)], object)

def wait_for(path):
    deadline = time.monotonic() + 60
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.005)

"""


def tensor(kind, name, datatype="INT32", dims=(1,), more=""):
    datatype = "STRING" if datatype == "BYTES" else datatype
    return f' {kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {list(dims)} {more} }}\n'


def io(datatype="INT32", dims=(1,), out=None, out_dims=None):
    """Input X and output Y."""
    output = tensor("output", "Y", out or datatype, out_dims or dims)
    return tensor("input", "X", datatype, dims) + output


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    def add(self, name, config=None, files=()):
        for relative, content in {"config.pbtxt": config, **dict(files)}.items():
            if content is not None:
                file = self.path / name / relative
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.path / name

    def python(self, name, config, body, files=(), versions=(1,)):
        """`body` is that of the class TritonPythonModel."""
        indented = textwrap.indent(textwrap.dedent(body), "    ")
        code = f"{PREAMBLE}class TritonPythonModel:\n{indented}\n"
        return self.add(name, config, {f"{v}/model.py": code for v in versions} | dict(files))

    def each(self, name, config, answer="reply(Y=get(r))", **more):
        """A Python model that gives every request `r` the `answer`."""
        body = f"""
            def initialize(self, args):
                self.args = args
            def execute(self, requests):
                return [{answer} for r in requests]
        """
        return self.python(name, config, body, **more)

    def constant(self, name, value, more="", **options):
        """Its Y is that number."""
        return self.each(name, io() + more, f"reply(Y=np.int32([{value}]))", **options)

    def onnx(self, name, nodes, inputs, outputs, config=None):
        """`inputs` and `outputs` map names to an ONNX type and a shape."""
        sides = [
            [helper.make_tensor_value_info(name, *spec) for name, spec in side.items()]
            for side in (inputs, outputs)
        ]
        graph = helper.make_graph(nodes, name, *sides)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.checker.check_model(model)
        return self.add(name, config, {"1/model.onnx": model.SerializeToString()})

    def echo(self):
        """Returns each optional input, named for its datatype, as out_<datatype>."""
        config = "".join(
            tensor("input", name, name, (-1, -1), "optional: true")
            + tensor("output", f"out_{name}", name, (-1, -1))
            for name in DTYPES
        )
        answer = "reply(**{'out_' + t.name(): t.as_numpy() for t in r.inputs()})"
        return self.each("echo", config, answer)

    def gated(self, name="gated", more="", **options):
        """Waits until the file named by X exists, having made one with ".started" added.

        Y is the process's id, the number of the execution, and the number of requests in it.
        """
        body = """
            runs = 0
            def execute(self, requests):
                self.runs += 1
                for r in requests:
                    if path := get(r).item().decode():
                        pathlib.Path(path + ".started").touch()
                        wait_for(path)
                y = np.int32([[os.getpid(), self.runs, len(requests)]])
                return [reply(Y=y) for r in requests]
        """
        config = "max_batch_size: 8\n" + io("BYTES", out="INT32", out_dims=[3]) + more
        return self.python(name, config, body, **options)

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import triton_python_backend_utils as pb

from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.core.messages import Request
from tests.support.repository import PREAMBLE, io, tensor

TELLS = io(out="BYTES")
EXECUTE = "def execute(self, requests): return [reply(Y=get(r)) for r in requests]\n"


def test_initialize_gets_tritons_arguments(repo, serve):
    repo.each("m", TELLS, "reply(Y=text(self.args | {'dir': pb.get_model_dir()}))")
    args = serve().told("m")
    folder = Path(args["model_repository"])
    assert folder.name == "m" and (folder / "1/model.py").is_file()
    config = json.loads(args.pop("model_config"))
    assert pb.get_output_config_by_name(config, "Y")["dims"] == [1]
    assert pb.get_input_config_by_name(config, "Y") is None
    assert not pb.using_decoupled_model_transaction_policy(config)
    assert args == {
        "model_instance_kind": "CPU",
        "model_instance_name": "m_0_0",
        "model_instance_device_id": "0",
        "model_repository": str(folder),
        "model_version": "1",
        "model_name": "m",
        "dir": str(folder / "1"),
    }


def test_siblings_import_plainly_and_relatively_and_nothing_is_written(repo, serve):
    code = PREAMBLE + "import plain_sibling, model_level\nfrom .lib.deep import C\n"
    code += "class TritonPythonModel:\n def execute(self, requests):\n"
    code += "  return [reply(Y=text([plain_sibling.A, model_level.B, C, __file__]))]"
    files = {"1/plain_sibling.py": "A = 1", "model_level.py": "B = 2", "1/lib/deep.py": "C = 3"}
    config = TELLS + 'backend: "python" default_model_filename: "main.py"'
    folder = repo.add("m", config, files | {"1/main.py": code})
    *values, file = serve().told("m")
    assert values == [1, 2, 3] and file.endswith("/m/1/main.py")
    assert not list(folder.rglob("__pycache__"))


def test_a_model_can_spawn_processes_and_ask_for_an_event_loop(repo, serve):
    body = """
        @staticmethod
        def square(x): return x * x
        def execute(self, requests):
            import multiprocessing
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                y = pool.apply_async(TritonPythonModel.square, [get(requests[0])]).get(60)
            return [reply(Y=asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, y)))]
    """
    repo.python("m", io(), body)
    assert serve().infer("m", {"X": np.int32([3])})["Y"] == 9


def test_inputs_are_writable_and_outputs_may_be_anything_numpy(repo, serve):
    config = tensor("input", "X", dims=[2, 2]) + tensor("output", "T", dims=[2, 2])
    config += "".join(tensor("output", name, "BYTES", [-1]) for name in ("S", "U", "O"))
    body = """
        def execute(self, requests):
            get(requests[0])[:] += 1
            odd = np.array(["é", b"b", 7], object)
            return [reply(T=get(requests[0]).T, S=[b"ab"], U=["é"], O=odd, unlisted=[1])]
    """
    repo.python("m", config, body)
    got = serve().infer("m", {"X": np.int32([[1, 2], [3, 4]])})
    assert {name: array.tolist() for name, array in got.items()} == {
        "T": [[2, 4], [3, 5]],
        "S": [b"ab"],
        "U": ["é".encode()],
        "O": ["é".encode(), b"b", b"7"],
    }


def test_a_response_does_not_change_when_the_model_reuses_its_array():
    reused = np.int32([1])
    response = pb.InferenceResponse([pb.Tensor("Y", reused)])._export(Request({}, ("Y",)), print)
    reused += 1
    assert response.outputs["Y"] == 1


def test_reshape_both_ways(repo, serve):
    config = "max_batch_size: 4" + tensor(
        "input", "X", dims=[-1, 6], more="reshape { shape: [-1, 2, 3] }"
    )
    config += tensor("output", "Y", more="reshape {}")
    repo.each("m", config, "reply(Y=np.int32([get(r).ndim, get(r).shape[1]]))")
    assert serve().infer("m", {"X": np.ones((2, 5, 6), np.int32)})["Y"].tolist() == [[4], [5]]


COMPLETING = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "X", "data_type": "TYPE_INT32", "dims": [2]})
    config.add_output({"name": "Y", "data_type": "TYPE_INT32", "dims": [2]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config
"""


@pytest.mark.parametrize("config", [None, 'input { name: "X" }'])
def test_auto_complete_config(repo, serve, config):
    repo.python("m", config, COMPLETING + EXECUTE)
    client = serve()
    assert client.call("/v2/models/m/config")[1]["dynamic_batching"]["preferred_batch_size"] == [4]
    assert client.infer("m", {"X": np.int32([[1, 2]])})["Y"].tolist() == [[1, 2]]


def test_auto_completion_can_be_turned_off(repo, serve):
    repo.python("m", io(), COMPLETING + EXECUTE)
    assert serve(disable_auto_complete_config=True).infer("m", {"X": np.int32([1])})["Y"] == 1


@pytest.mark.parametrize(
    ("config", "body", "says"),
    [
        (io(), COMPLETING + EXECUTE, r"model.py:\d+: ValueError: dims of input 'X' is \[1\]"),
        ("max_batch_size: 8", COMPLETING + EXECUTE, "max_batch_size is 8"),
        (io(), EXECUTE + "def initialize(self, args): 1 / 0", r"model.py:21: ZeroDivisionError"),
        (io(), EXECUTE + "def initialize(self, args): sys.exit(3)", "SystemExit"),
        (io(), "import absent_package", "No module named 'absent_package'"),
        (io(), "def execute(:", r"SyntaxError.*line 20"),
        (io(), "pass", "a method execute"),
    ],
)
def test_load_errors_name_the_line(repo, serve, config, body, says):
    repo.python("m", config, body)
    with pytest.raises(LoadError, match=says):
        serve()


def test_finalize_runs_on_the_thread_that_initialized(repo, serve, tmp_path):
    body = f"""
        def initialize(self, args): self.thread = threading.get_ident()
        def finalize(self):
            pathlib.Path("{tmp_path}/done").write_text(str(self.thread == threading.get_ident()))
        {EXECUTE}"""
    repo.python("m", io(), body)
    serve().server.stop()
    assert (tmp_path / "done").read_text() == "True"


def test_the_logger(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.INFO, "manta"):
        pb.Logger.log_verbose("hidden")
        pb.Logger.log_info("100%s")
        pb.Logger.log("b", pb.Logger.WARNING)
        pb.Logger.log_error("c")
    assert [(r.levelname, r.getMessage()) for r in caplog.records] == [
        ("INFO", "100%s"),
        ("WARNING", "b"),
        ("ERROR", "c"),
    ]


def test_datatype_helpers():
    assert pb.triton_string_to_numpy("TYPE_STRING") is np.object_
    assert [pb.triton_to_numpy_type(n) for n in (1, 8, 11)] == [np.bool_, np.int32, np.float32]
    assert [pb.numpy_to_triton_type(t) for t in (np.int64, np.bytes_, object)] == [9, 13, 13]
    packed = pb.serialize_byte_tensor(np.array([b"a", "é"], object))
    assert packed == b"\x01\0\0\0a\x02\0\0\0\xc3\xa9"
    assert pb.deserialize_bytes_tensor(packed).tolist() == [b"a", "é".encode()]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: pb.Tensor("", np.int32([1])),
        lambda: pb.Tensor("Y", [1]),
        lambda: pb.Tensor("Y", np.array([1j])),
        lambda: pb.InferenceResponse([np.int32([1])]),
        lambda: pb.InferenceResponse(error="text"),
        lambda: pb.InferenceResponse(parameters={"p": None}),
    ],
)
def test_misuse_raises_tritons_exception(misuse):
    with pytest.raises(pb.TritonModelException):
        misuse()

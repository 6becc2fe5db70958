"""The promises of docs/reliability.md and docs/access.md, for each placement and each way in.

A test class inherits from `Promises`, and has a fixture `client` for a server with `SETTINGS`.
"""

import contextlib
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.support import pipelines
from tests.support.client import Gate, background, inputs, until
from tests.support.repository import io, tensor

PLACEMENTS = {"own": "", "pool": "pool: main\n", "demand": "pool: main\nload: on_demand\n"}
PLACEMENTS["ingress"] = "pool: ingress\n"
TARGETS = ("plain", "ensemble", "split")
WAYS = ("http", "grpc", "generate", "stream", "openai")
KEYS = """
- {name: ops, key: root, admin: true}
- {name: first, key: one}
- {name: second, key: two}
- {name: stranger, key: three, models: [other]}
"""
SETTINGS = {
    "model_control_mode": "explicit",
    "load_model": "*",
    "cache_config": "local,size=1048576",
    "http_header_forward_pattern": "^x-tenant",
    "grpc_header_forward_pattern": "^x-tenant",
    "force_cpu": True,
}
_TEXT = tensor("input", "text_input", "BYTES") + tensor("output", "text_output", "BYTES")
_OBEYS = """
    def execute(self, requests):
        (r,) = requests
        command, _, rest = get(r, "text_input").item().decode().partition(" ")
        if command == "raise":
            raise ValueError("/srv/private/weights.bin is bad")
        if command == "wait":
            pathlib.Path(rest + ".started").touch()
            deadline = time.monotonic() + 60
            while not r.is_cancelled() and time.monotonic() < deadline:
                time.sleep(0.005)
            pathlib.Path(rest + (".cancelled" if r.is_cancelled() else ".ignored")).touch()
        tenant = json.loads(r.parameters()).get("x-tenant", "")
        return [reply(text_output=np.array([rest + tenant], object))]
"""


def write_models(repo):
    for placement, options in PLACEMENTS.items():
        files = {"serve.yaml": options + "openai: true"}
        split = {"serve.yaml": options + "openai: true\ntraffic: {1: 50, 2: 50}"}
        repo.python(f"{placement}-plain", _TEXT, _OBEYS, files)
        repo.python(f"{placement}-split", _TEXT + _CACHED, _OBEYS, split, versions=(1, 2))
        maps = ({"text_input": "text_input"}, {"text_output": "text_output"})
        step = pipelines.step(f"{placement}-plain", *maps)
        pipelines.ensemble(repo, f"{placement}-ensemble", _TEXT + _CACHED, step)
        repo.add(f"{placement}-ensemble", None, {"serve.yaml": "openai: true"})

        pipelines.total(repo, f"{placement}-total", files={"serve.yaml": options})
        step = pipelines.step(f"{placement}-total", "X", "Y")
        config = "max_batch_size: 2" + io(out_dims=[2])
        pipelines.ensemble(repo, f"{placement}-total-ensemble", config, step)


_CACHED = "response_cache { enable: true }"


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def _http_request(way, model, text):
    if way == "openai":
        return "/v1/completions", {"model": model, "prompt": text}
    if way == "generate":
        return f"/v2/models/{model}/generate", {"text_input": text}
    given = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [text]}
    return f"/v2/models/{model}/infer", {"inputs": [given]}


def _grpc_inputs(text):
    return inputs(triton_grpc, {"text_input": np.array([text.encode()], object)})


def ask(client, way, model, text, key="one", **headers):
    """The answer's text. A refusal is raised, with its status in its text."""
    headers |= bearer(key)
    if way in ("grpc", "stream"):
        with client.triton("grpc") as triton:
            if way == "grpc":
                result = triton.infer(model, _grpc_inputs(text), headers=headers)
            else:
                arrived = queue.SimpleQueue()
                triton.start_stream(lambda result, error: arrived.put(error or result), 60, headers)
                with contextlib.suppress(InferenceServerException):  # It is refused already.
                    triton.async_stream_infer(model, _grpc_inputs(text))
                if isinstance(result := arrived.get(timeout=60), Exception):
                    raise result
        return result.as_numpy("text_output").item().decode()
    status, answer = client.call(*_http_request(way, model, text), headers)
    if status != 200:
        raise InferenceServerException(json.dumps(answer), str(status))
    if way == "openai":
        return answer["choices"][0]["text"]
    return answer["text_output"] if way == "generate" else answer["outputs"][0]["data"][0]


def hang_up_once_started(client, way, model, gate):
    text = f"wait {gate.path}"
    if way in ("grpc", "stream"):
        with client.triton("grpc") as triton:
            x = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
            x["contents"] = {"bytes_contents": [text.encode()]}
            request = service_pb2.ModelInferRequest(model_name=model, inputs=[x])
            stub, metadata = triton._client_stub, list(bearer("one").items())
            if way == "grpc":
                call = stub.ModelInfer.future(request, metadata=metadata)
            else:
                call = stub.ModelStreamInfer(iter([request]), metadata=metadata)
            until(lambda: gate.reached)
            call.cancel()
        return
    path, body = _http_request(way, model, text)
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer one\r\nContent-Length: {len(data)}"
    with client.socket() as connection:
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        until(lambda: gate.reached)


@pytest.mark.parametrize("placement", PLACEMENTS)
class Promises:
    @pytest.fixture(params=TARGETS)
    def model(self, request, placement):
        return f"{placement}-{request.param}"

    def test_each_request_gets_its_own_answer_beside_one_that_fails(self, client, model):
        texts = {f"{model} {way} {number}": way for way in WAYS for number in range(3)}
        failing = [background(ask, client, way, model, "raise") for way in WAYS]
        answers = [background(ask, client, way, model, f"echo {x}") for x, way in texts.items()]
        assert [answer.result(60) for answer in answers] == list(texts)
        for error in (str(each.exception(60)) for each in failing):
            assert "weights.bin is bad" in error and "private" not in error

    def test_a_client_needs_a_key_that_has_the_model(self, client, model):
        for way in WAYS:
            for key, says in (("", "needs an API key"), ("x", "not valid"), ("three", "no access")):
                with pytest.raises(InferenceServerException, match=says):
                    ask(client, way, model, "echo a", key)
        statuses = [
            client.raw(f"/v2/models/{model}/ready", None, bearer(x))[0].status
            for x in ("", "three", "one")
        ]
        assert statuses == [401, 403, 200]

    def test_one_tenant_never_gets_anothers_answer(self, client, model):
        for way in WAYS:
            for tenant in "aabba":
                assert (
                    ask(client, way, model, "echo for ", **{"x-tenant": tenant}) == f"for {tenant}"
                )

    def test_a_client_that_leaves_cancels_its_request(self, client, model, tmp_path):
        for way in WAYS:
            hang_up_once_started(client, way, model, Gate(tmp_path / way))
            assert [
                each.suffix for each in until(lambda way=way: [*tmp_path.glob(f"{way}.[ci]*")])
            ] == [".cancelled"]

    @pytest.mark.parametrize("name", ["total", "total-ensemble"])
    @pytest.mark.parametrize("protocol", ["http", "grpc"])
    def test_a_sequence_belongs_to_its_key(self, client, placement, name, protocol):
        def add(key, x, **flags):
            model = f"{placement}-{name}"
            return pipelines.add(client, 7, x, model, protocol, headers=bearer(key), **flags)[0]

        assert add("one", 5, start=True) == 5
        with pytest.raises(InferenceServerException, match=r"never started|has ended"):
            add("two", 1)
        assert add("two", 100, start=True) == 100
        assert (add("one", 1), add("two", 1, end=True), add("one", 1, end=True)) == (6, 101, 7)

"""The soak's models, and the calls that check their answers."""

import json
import random
import socket
import struct

import numpy as np
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from onnx import TensorProto
from onnx.helper import make_node

from tests.support import pipelines
from tests.support.client import inputs
from tests.support.promises import bearer
from tests.support.repository import io

PATIENCE_S = 60
"""A request that takes longer is hung."""
VICTIMS = ("negate", "relay", "count", "total", "pool-main")
"""The models whose replicas are killed. That of `double` is spared, to show its growth."""
IDEMPOTENT = "negate"
COLD = [f"cold{number}" for number in range(10)]
"""They load on demand, in a pool with room for a few of them."""
POOL = "--pools={main: {max_resident_bytes: 60 MiB}}"
_NEAR, _FAR = (f"ray_actor_options: {{resources: {{{node}: 1}}}}" for node in ("near", "far"))
PLACES = (f"--ingress-options={{{_NEAR}}}", f"--model-defaults={{{_FAR}}}")
"""The models are on another node than the ingresses, but for two."""
KEYS = "".join(f"- {{name: user{n}, key: key{n}}}\n" for n in range(64))
KEYS += "- {name: ops, key: root, admin: true}"
_POOLED = {"serve.yaml": "pool: main"}


class WrongAnswerError(Exception):
    pass


def split_options(weight):
    return f"pool: main\ntraffic: {{1: {weight}, 2: {100 - weight}}}\nshadow: {{3: 50}}"


def write_models(repo):
    rows = "max_batch_size: 8 dynamic_batching {}" + io(dims=[-1])
    repo.each("double", rows, "reply(Y=get(r) * 2)")
    repo.each("reloaded", rows, "reply(Y=get(r) + 1)", files={"serve.yaml": _NEAR})
    side = (TensorProto.INT32, ["rows", "n"])
    repo.onnx("negate", [make_node("Neg", ["X"], ["Y"])], {"X": side}, {"Y": side}, rows)
    pipelines.relay(repo, "relay", "double", rows)
    steps = [("double", "X", "a"), ("reloaded", "a", "b"), ("negate", "b", "Y")]
    config = "max_batch_size: 8" + io(dims=[-1])
    pipelines.ensemble(repo, "steps", config, *(pipelines.step(*each) for each in steps))
    repo.each("pooled", rows, "reply(Y=get(r) + 1)", files=_POOLED)
    pipelines.relay(repo, "pooled_relay", "pooled", rows, files=_POOLED)
    for name in COLD:
        body = """
            def initialize(self, args):
                self.weights = np.ones(8 * 2**20, np.uint8)
            def execute(self, requests):
                return [reply(Y=get(r) * 3) for r in requests]
        """
        repo.python(name, rows, body, files={"serve.yaml": "{pool: main, load: on_demand}"})
    repo.onnx("pooled_negate", [make_node("Neg", ["X"], ["Y"])], {"X": side}, {"Y": side}, rows)
    repo.add("pooled_negate", None, _POOLED)
    repo.onnx("in_ingress", [make_node("Neg", ["X"], ["Y"])], {"X": side}, {"Y": side}, rows)
    repo.add("in_ingress", None, {"serve.yaml": "pool: ingress"})
    pipelines.relay(repo, "relay_to_ingress", "in_ingress", rows, files=_POOLED)
    steps = [("cold0", "X", "a"), ("pooled", "a", "b"), ("pooled_negate", "b", "Y")]
    pipelines.ensemble(repo, "pooled_steps", config, *(pipelines.step(*each) for each in steps))
    answer = "reply(Y=get(r) + int(self.args['model_version']))"
    repo.each("split", rows, answer, versions=(1, 2, 3), files={"serve.yaml": split_options(50)})
    pipelines.counter(repo)
    pipelines.total(repo, strategy="oldest { max_candidate_sequences: 256 }")


_RIGHT = {
    "double": lambda x: x * 2,
    "reloaded": lambda x: x + 1,
    "negate": lambda x: -x,
    "relay": lambda x: x * 2,
    "steps": lambda x: -(x * 2 + 1),
    "pooled_relay": lambda x: x + 1,
    "pooled_negate": lambda x: -x,
    "in_ingress": lambda x: -x,
    "relay_to_ingress": lambda x: -x,
    "pooled_steps": lambda x: -(x * 3 + 1),
}


def _expect(got, right):
    if not np.array_equal(got, right):
        raise WrongAnswerError(f"{got} in place of {right}")


class Caller:
    """One thread's connections. Each of `CALLS` returns if the server did the right thing."""

    def __init__(self, client, seed, number):
        self._key = bearer(f"key{number}")
        self._client = client
        self._random = random.Random(seed)
        self._values = np.random.default_rng(seed)
        self.reconnect()

    def reconnect(self):
        host, client = self._client.host, self._client
        self._grpc = triton_grpc.InferenceServerClient(f"{host}:{client.grpc_port}")
        self._http = triton_http.InferenceServerClient(
            f"{host}:{client.http_port}", network_timeout=PATIENCE_S
        )

    def choose(self):
        return self._random.choices(list(CALLS), list(CALLS.values()))[0]

    def _result(self, model, x, **options):
        """The version that answered, and Y."""
        options["headers"] = dict(self._key)
        if self._random.random() < 0.5:
            result = self._http.infer(model, inputs(triton_http, {"X": x}), **options)
            return result.get_response()["model_version"], result.as_numpy("Y")
        given = inputs(triton_grpc, {"X": x})
        result = self._grpc.infer(model, given, client_timeout=PATIENCE_S, **options)
        return result.get_response().model_version, result.as_numpy("Y")

    def _infer(self, model, x, **options):
        return self._result(model, x, **options)[1]

    def split(self):
        x = self._values.integers(0, 2**20, (1, 4), "i4")
        version, y = self._result("split", x)
        _expect(y, x + int(version))
        _expect(version in ("1", "2"), True)

    def _check(self, shape):
        model, x = self._random.choice(list(_RIGHT)), self._values.integers(0, 2**20, shape, "i4")
        _expect(self._infer(model, x), _RIGHT[model](x))

    def small(self):
        self._check((self._random.randint(1, 4), self._random.choice([4, 16])))

    def large(self):
        self._check((1, self._random.choice([100_000, 1_000_000, 4_500_000])))

    def cold(self):
        x = self._values.integers(0, 2**20, (1, 4), "i4")
        _expect(self._infer(self._random.choice(COLD), x), x * 3)

    def sequence(self):
        id, total = self._random.randrange(1, 4), 0  # The other keys use the same ids.
        for index in range(4):
            total += (x := self._random.randrange(1000))
            flags = {"sequence_start": index == 0, "sequence_end": index == 3}
            _expect(self._infer("total", np.int32([[x]]), sequence_id=id, **flags)[0, 0], total)

    def stream(self):
        count = self._random.randint(1, 30)
        response, body = self._client.raw(
            "/v2/models/count/generate_stream", {"X": count}, self._key
        )
        if response.status != 200:
            raise triton_http.InferenceServerException(body.decode(), str(response.status))
        events = [json.loads(event[5:]) for event in body.split(b"\n\n") if event]
        values = [event["Y"] for event in events if "error" not in event]
        _expect(values, range(len(values)))
        if events and "error" in events[-1]:
            raise triton_http.InferenceServerException(events[-1]["error"])
        _expect(len(values), count)

    def bad(self):
        tensor = {"name": "X", "datatype": "INT32", "shape": [1, 2], "data": [1]}
        junk = self._random.randbytes(self._random.randrange(1, 200))
        body = self._random.choice([junk, {"inputs": [tensor]}, {"inputs": []}, b"[" * 5000])
        _expect(self._client.raw("/v2/models/steps/infer", body, self._key)[0].status, 400)

    def disconnect(self):
        """It has no answer to check. What it could spoil is the others', and the memory."""
        path, body = self._random.choice(
            [("count/generate_stream", b'{"X": 2000}'), ("steps/infer", bytes(2 * 2**20))]
        )
        raw = "Inference-Header-Content-Length: 0\r\n" * path.endswith("infer")
        raw += f"Authorization: {self._key['authorization']}\r\n"
        head = f"POST /v2/models/{path} HTTP/1.1\r\n{raw}Content-Length: {len(body)}\r\n\r\n"
        with self._client.socket() as connection:
            connection.sendall(head.encode() + body[: self._random.choice([5, len(body)])])
            if self._random.random() < 0.5:  # A reset, and not a goodbye.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


CALLS = {
    Caller.small: 80,
    Caller.split: 10,
    Caller.large: 2,
    Caller.cold: 2,
    Caller.sequence: 5,
    Caller.stream: 5,
    Caller.bad: 5,
    Caller.disconnect: 1,
}

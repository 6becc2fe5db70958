"""The calls that work the same on a Server and on a handle to a cluster."""

import asyncio
import queue
from concurrent.futures import CancelledError

import numpy as np
import pytest

from serve_app import Code, Request, RequestError
from tests.support import pipelines
from tests.support.client import Gate, until
from tests.support.repository import io

CPU = "instance_group { kind: KIND_CPU }"


def add_models(repo):
    tells = (
        "pb.InferenceResponse([pb.Tensor('Y', get(r) * 2)], parameters=json.loads(r.parameters()))"
    )
    repo.each("twice", io(dims=[-1]) + CPU, tells)
    pipelines.counter(repo)
    pipelines.patient(repo)


class ApiContract:
    """Its `api` has those models, in explicit mode."""

    def test_a_request_is_edited_and_sent_again(self, api):
        request = Request("twice", {"X": np.int32([1, 2])}, parameters={"a": 1, "priority": 2})
        first = api.infer(request)
        request.inputs["X"], request.parameters["a"] = np.int32([3]), "b"
        second = api.infer(request)
        assert (first["Y"].tolist(), first.parameters) == ([2, 4], {"a": 1})
        assert (second["Y"].tolist(), second.parameters) == ([6], {"a": "b"})

    def test_outputs_go_into_the_callers_buffers(self, api):
        exact, roomy, x = np.zeros(2, np.int32), np.zeros(3, np.int32), {"X": np.int32([1, 2])}
        assert api.infer("twice", x, into={"Y": exact})["Y"] is exact
        assert np.shares_memory(api.infer("twice", x, into={"Y": roomy})["Y"], roomy)
        assert (exact.tolist(), roomy.tolist()) == ([2, 4], [2, 4, 0])
        for wrong in (
            {"Y": exact[:1]},
            {"Y": np.zeros(2)},
            {"Y": roomy[::2]},
            {"Y": [0]},
            {"Z": exact},
        ):
            with pytest.raises(RequestError, match="buffer"):
                api.infer("twice", x, into=wrong)

    @pytest.mark.parametrize(
        ("model", "x", "code", "says"),
        [
            ("nobody", np.int32([1]), Code.NOT_FOUND, "unknown"),
            ("twice", np.float32([1]), Code.INVALID_ARG, "datatype 'FP32'"),
            ("twice", np.int32([[1]]), Code.INVALID_ARG, "shape"),
            ("twice", np.complex64([1]), Code.INVALID_ARG, "complex64"),
            ("twice", [[1], []], Code.INVALID_ARG, "no tensor"),
            ("count", np.int32([1]), Code.UNSUPPORTED, "use stream"),
        ],
    )
    def test_errors(self, api, model, x, code, says):
        with pytest.raises(RequestError, match=says) as raised:
            api.infer(model, {"X": x})
        assert raised.value.code == code

    def test_classification(self, api):
        x = {"X": np.int32([1, 3, 2])}
        result = api.infer("twice", x, parameters={"classification": 2})
        assert (result["Y"].tolist(), result.parameters) == ([b"6:1", b"4:2"], {})
        with pytest.raises(RequestError, match="whole number"):
            api.infer("twice", x, parameters={"classification": "2"})

    def test_a_small_result_is_writable(self, api):
        assert api.infer("twice", {"X": np.ones(50_000, np.int32)})["Y"].flags.writeable

    def test_async_calls_and_callbacks(self, api):
        async def many():
            calls = (api.infer_async("twice", {"X": np.int32([n])}) for n in range(20))
            return [result["Y"].item() for result in await asyncio.gather(*calls)]

        assert asyncio.run(many()) == list(range(0, 40, 2))
        seen = queue.SimpleQueue()
        call = api.submit("twice", {"X": np.int32([1])})
        call.add_done_callback(lambda done: seen.put(api.infer("twice", {"X": done.result()["Y"]})))
        assert seen.get(timeout=30)["Y"] == 4

    def test_streams(self, api):
        async def read(n):
            return [
                result["Y"].item() async for result in api.stream("count", {"X": np.int32([n])})
            ]

        assert asyncio.run(read(50)) == list(range(50))
        assert [len(list(api.stream(m, {"X": np.int32([0])}))) for m in ("count", "twice")] == [
            0,
            1,
        ]
        failing = api.stream("count", {"X": np.int32([-1])})
        assert next(failing)["Y"] == 0
        with pytest.raises(RequestError, match="negative"):
            next(failing)

    @pytest.mark.parametrize("how", ["cancel", "timeout", "task", "dropped stream"])
    def test_cancelling_reaches_the_running_model(self, api, tmp_path, how):
        gate = Gate(tmp_path / "gate")
        x = {"X": [[str(gate.path)]]}

        async def give_up():
            task = asyncio.create_task(api.infer_async("patient", x))
            await asyncio.to_thread(until, lambda: gate.reached)
            task.cancel()

        if how == "timeout":
            with pytest.raises(TimeoutError):
                api.infer("patient", x, timeout=1)
        elif how == "task":
            asyncio.run(give_up())
        else:
            call = api.submit("patient", x) if how == "cancel" else api.stream("patient", x)
            until(lambda: gate.reached)
            if how == "cancel":
                assert call.cancel()
                with pytest.raises(CancelledError):
                    call.result()
            del call
        until(lambda: gate.path.exists() or not gate.reached)

    def test_metadata_and_control(self, api):
        assert api.is_ready() and api.is_ready("twice", 1) and not api.is_ready("twice", 2)
        assert api.metadata()["name"] == "manta" and api.metadata("twice")["versions"] == ["1"]
        api.infer("twice", {"X": np.int32([1])})
        assert api.statistics("twice")[0]["inference_count"] > 0
        api.unload("patient")
        assert not api.is_ready("patient")
        api.load("patient", api.config("twice") | {"name": "patient"})
        assert {"name": "patient", "version": "1", "state": "READY"} in api.index()
        assert api.metadata("patient")["inputs"] == api.metadata("twice")["inputs"]
        api.load("patient")
        assert api.metadata("patient")["inputs"] != api.metadata("twice")["inputs"]
        with pytest.raises(RequestError, match="no repository"):
            api.load("nobody")

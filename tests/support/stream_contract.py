"""What must hold for streams and cancellation, in one process and across a cluster alike."""

import contextlib
import http.client
import json
import time
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import pipelines
from tests.support.client import Gate, given, until
from tests.support.pipelines import DECOUPLED, FLOOD, ensemble, step
from tests.support.repository import io

FORWARD = """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        call = pb.InferenceRequest(model_name="flood", inputs=requests[0].inputs())
        for response in call.exec(decoupled=True):
            sender.send(response)
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def add_models(repo, **options):
    pipelines.flood(repo, **options)
    repo.python("flood_call", FLOOD + DECOUPLED, FORWARD)
    ensemble(repo, "flood_steps", FLOOD, step("flood_call", "X", "Y"))
    pipelines.patient(repo, **options)
    pipelines.relay(repo, "patient_call", "patient", io("BYTES", [1, 1]))
    ensemble(repo, "patient_steps", io("BYTES", [1, 1]), step("patient_call", "X", "Y"))


@contextlib.contextmanager
def _unread_events(client, model, text):
    connection = http.client.HTTPConnection("127.0.0.1", client.http_port, timeout=60)
    connection.request(
        "POST", f"/v2/models/{model}/generate_stream", json.dumps({"X": text.decode()})
    )
    with contextlib.closing(connection), connection.getresponse() as response:
        yield filter(bytes.strip, response)


def settled(tally):
    """How many responses the model had sent when it stopped getting on."""
    count, before = until(lambda: tally.exists() and tally.stat().st_size), None
    while count != before:
        time.sleep(0.5)
        count, before = tally.stat().st_size, count
    return count


class StreamContract:
    @pytest.mark.parametrize("model", ["flood", "flood_steps"])
    @pytest.mark.parametrize(
        "opening", [pipelines.unread_stream, _unread_events], ids=["grpc", "http"]
    )
    def test_a_slow_reader_slows_the_producer(self, client, tmp_path, model, opening):
        tally = tmp_path / "tally"
        with opening(client, model, bytes(tally)) as responses:
            ahead = settled(tally)
            assert ahead < 400
            for _ in range(ahead + 50):
                next(responses)
        until(Path(f"{tally}.cancelled").exists)

    @pytest.mark.parametrize("model", ["patient", "patient_steps"])
    def test_a_disconnect_reaches_the_running_model(self, client, tmp_path, model):
        gate = Gate(tmp_path / "gate")
        connection = http.client.HTTPConnection("127.0.0.1", client.http_port)
        body = json.dumps({"inputs": [given("X", "BYTES", [1, 1], [str(gate.path)])]})
        connection.request("POST", f"/v2/models/{model}/infer", body)
        until(lambda: gate.reached)
        connection.close()
        until(gate.path.exists)

    def test_a_deadline_reaches_the_running_model(self, client, tmp_path):
        gate = Gate(tmp_path / "gate")
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer("patient_steps", gate.input, client_timeout=2)
        until(gate.path.exists)

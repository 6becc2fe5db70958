"""Models and clients for ensembles, calls between models, streams and sequences."""

import contextlib
import queue

import grpc
import numpy as np
import tritonclient.grpc as triton_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.client import inputs
from tests.support.repository import io, tensor

DECOUPLED = "model_transaction_policy { decoupled: true }\n"
CONTROLS = """
control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
control_input { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [5, 7] } }
control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [0, 1] } }
"""


def step(model, takes, gives, version=-1):
    """`takes` and `gives` are the ensemble's names for X and Y, or whole maps."""
    sides = {"input_map": ("X", takes), "output_map": ("Y", gives)}
    maps = [
        f'{field} {{ key: "{key}" value: "{value}" }}'
        for field, (default, given) in sides.items()
        for key, value in (given if isinstance(given, dict) else {default: given}).items()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'


def ensemble(repo, name, config, *steps):
    repo.add(name, f'platform: "ensemble" {config} ensemble_scheduling {{\n{"".join(steps)}}}')


def counter(repo, name="count", **options):
    """Sends 0 to |X| - 1 from a thread, and then an error if X is negative."""
    body = """
        def execute(self, requests):
            for r in requests:
                arguments = r.get_response_sender(), get(r).item()
                threading.Thread(target=self.count, args=arguments).start()
        def count(self, sender, n):
            for i in range(abs(n)):
                sender.send(reply(Y=np.int32([i])))
            last = pb.InferenceResponse(error=pb.TritonError("negative")) if n < 0 else None
            sender.send(last, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    repo.python(name, io() + DECOUPLED, body, **options)


def thrice(repo):
    """Sends X three times, without leaving `execute`."""
    body = """
        def execute(self, requests):
            for flags in (0, 0, 0, 1):
                response = None if flags else reply(Y=get(requests[0]))
                requests[0].get_response_sender().send(response, flags)
    """
    repo.python("thrice", io(dims=[-1]) + DECOUPLED, body)


FLOOD = io("BYTES", out="BYTES")


def flood(repo, name="flood", **options):
    """Sends 256 KB responses until it is cancelled, counting them in the file named by X."""
    body = """
        def execute(self, requests):
            sender, path = requests[0].get_response_sender(), get(requests[0]).item().decode()
            with open(path, "wb", buffering=0) as tally:
                while not sender.is_cancelled() and tally.tell() < 4000:
                    sender.send(reply(Y=np.array([b"x" * 2**18], object)))
                    tally.write(b".")
            pathlib.Path(path + (".cancelled" if sender.is_cancelled() else ".done")).touch()
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    repo.python(name, FLOOD + DECOUPLED, body, **options)


def patient(repo, name="patient", **options):
    """Runs until it is cancelled. It then makes the file named by X, as `Gate.open` would."""
    body = """
        def execute(self, requests):
            path, deadline = get(requests[0]).item().decode(), time.monotonic() + 60
            pathlib.Path(path + ".started").touch()
            while not requests[0].is_cancelled() and time.monotonic() < deadline:
                time.sleep(0.005)
            pathlib.Path(path).touch()
            return [reply(Y=get(requests[0]))]
    """
    repo.python(name, io("BYTES", [1, 1]), body, **options)


def relay(repo, name, target, config, **options):
    """Passes its request on to `target`, and that one's response back."""
    call = f"pb.InferenceRequest(model_name={target!r}, inputs=r.inputs()).exec()"
    repo.each(name, config, call, **options)


def total(repo, name="total", strategy="oldest { max_candidate_sequences: 8 }", more="", **options):
    """Y is the sum of the sequence's X so far, and the process's id."""
    config = "max_batch_size: 2" + tensor("input", "X") + tensor("output", "Y", dims=[2]) + more
    config += (
        f"sequence_batching {{ {strategy} {CONTROLS} max_sequence_idle_microseconds: 60000000 }}"
    )
    body = """
        totals = {}
        def execute(self, requests):
            return [self.add(r, r.correlation_id()) for r in requests]
        def add(self, r, id):
            self.totals[id] = (0 if get(r, "START") else self.totals.get(id, 0)) + get(r).item()
            return reply(Y=np.int32([[self.totals[id], os.getpid()]]))
    """
    repo.python(name, config, body, **options)


def add(client, id, x, model="total", protocol="grpc", start=False, end=False, **options):
    flags = {"sequence_id": id, "sequence_start": start, "sequence_end": end}
    return client.infer(model, {"X": np.int32([[x]])}, protocol, **flags, **options)["Y"][
        0
    ].tolist()


def stream(client, model, requests, **start):
    """Send (arrays, options) pairs on one gRPC stream. Gives each response's Y, or its error."""
    arrived, seen = queue.SimpleQueue(), []
    with client.triton("grpc") as triton:
        triton.start_stream(lambda result, error: arrived.put(error or result), 60, **start)
        for arrays, options in requests:
            triton.async_stream_infer(model, inputs(triton_grpc, arrays), **options)
        triton.stop_stream()
    while not arrived.empty():
        got = arrived.get()
        if isinstance(got, Exception):
            seen.append(str(got))
        elif got.get_response().outputs:
            seen.append(got.as_numpy("Y").ravel().tolist()[0])
        else:
            reply = got.get_response()
            seen.append((reply.id, reply.parameters["triton_final_response"].bool_param))
    return seen


@contextlib.contextmanager
def unread_stream(client, model, text, times=1):
    """A gRPC stream of responses to one string. Nothing is read until the test does so."""
    x = {"name": "X", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [text]}}
    request = service_pb2.ModelInferRequest(model_name=model, inputs=[x])
    with grpc.insecure_channel(f"127.0.0.1:{client.grpc_port}") as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            iter([request] * times)
        )

"""TLS and mutual TLS on both protocols."""

import http.client
import json
import socket
import ssl
import time

import gevent.ssl
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
import trustme
from cryptography.hazmat.primitives import serialization
from tritonclient.utils import InferenceServerException

from serve_app.core.errors import LoadError
from tests.support.client import PROTOCOLS, background, free_ports, inputs, until
from tests.support.local import LocalServer, run
from tests.support.repository import io


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "root.crt")
    for name, signer in (("server", authority), ("friend", authority), ("stranger", trustme.CA())):
        issued = signer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    key = serialization.load_pem_private_key((folder / "server.key").read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"phrase"))
    (folder / "locked.key").write_bytes(locked)
    return folder


def settings(pems, switch="use_ssl", protocols=PROTOCOLS, **files):
    files = {
        "server_cert": "server.crt",
        "server_key": "server.key",
        "root_cert": "root.crt",
    } | files
    values = {switch: True} | {name: pems / file for name, file in files.items()}
    return {f"{each}_{name}": value for each in protocols for name, value in values.items()}


def echo(client, protocol, pems, name=None, size=1):
    root, array = str(pems / "root.crt"), np.arange(size, dtype=np.int32)[None]
    cert, key = (name and str(pems / f"{name}.{kind}") for kind in ("crt", "key"))
    if protocol == "grpc":
        module, options = triton_grpc, {"private_key": key, "certificate_chain": cert}
        options["root_certificates"] = root
    else:
        context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(root)
        if name:
            context.load_cert_chain(cert, key)
        module, options = triton_http, {"ssl_context_factory": lambda **_: context}
    address = f"127.0.0.1:{getattr(client, f'{protocol}_port')}"
    with module.InferenceServerClient(address, ssl=True, **options) as triton:
        result = triton.infer("echo", inputs(module, {"INT32": array}))
    assert np.array_equal(result.as_numpy("out_INT32"), array)


def connect(client, pems):
    context = ssl.create_default_context(cafile=pems / "root.crt")
    return http.client.HTTPSConnection("127.0.0.1", client.http_port, timeout=30, context=context)


def test_tls(repo, serve, pems):
    repo.echo()
    client = serve(**settings(pems))
    for protocol in PROTOCOLS:
        echo(client, protocol, pems)
        echo(client, protocol, pems, size=1_000_000)
    with pytest.raises((OSError, http.client.HTTPException)):
        client.raw("/v2")
    with pytest.raises(InferenceServerException), client.triton("grpc") as triton:
        triton.is_server_live()


def test_mutual_tls(repo, serve, pems):
    repo.echo()
    client = serve(**settings(pems, "use_ssl_mutual"))
    for protocol in PROTOCOLS:
        for name in (None, "stranger"):
            with pytest.raises((OSError, http.client.HTTPException, InferenceServerException)):
                echo(client, protocol, pems, name)
        echo(client, protocol, pems, "friend")


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"server_cert": "absent"}, "server-cert: .*absent cannot be read: No such file"),
        ({"server_cert": "server.key"}, "server-cert: .* holds no certificate"),
        ({"server_key": "."}, "server-key: .* cannot be read"),
        ({"server_key": "server.crt"}, "server-key: .* holds no private key"),
        ({"server_key": "friend.key"}, "server-key: .* is not the key of"),
        ({"server_key": "locked.key"}, "server-key: .* is encrypted"),
        ({"root_cert": "server.key"}, "root-cert: .* holds no certificate"),
    ],
)
def test_a_wrong_file_opens_no_port(repo, pems, protocol, files, says):
    ports = free_ports()
    with pytest.raises(LoadError, match=f"--{protocol}-{says}"):
        LocalServer(repo, ports=ports, **settings(pems, "use_ssl_mutual", [protocol], **files))
    for port in ports.values():
        socket.create_server(("127.0.0.1", port)).close()


def test_a_refused_body_gets_its_answer(serve, pems, caplog):
    connection = connect(serve(http_max_input_size=10, **settings(pems)), pems)
    connection.request("POST", "/v2/repository/index", bytes(2_000_000))
    assert b"exceeds the limit" in connection.getresponse().read()
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_a_client_that_leaves_cancels_its_request(repo, serve, pems, tmp_path, caplog):
    body = f"""
        def execute(self, requests):
            pathlib.Path("{tmp_path}/started").touch()
            for _ in range(3000):
                if requests[0].is_cancelled():
                    pathlib.Path("{tmp_path}/cancelled").touch()
                    break
                time.sleep(0.01)
            return [reply(Y=get(requests[0]))]
    """
    repo.python("m", io(), body)
    connection = connect(serve(**settings(pems)), pems)
    connection.request("POST", "/v2/models/m/generate", json.dumps({"X": 1}))
    until((tmp_path / "started").exists)
    connection.close()
    until((tmp_path / "cancelled").exists)
    assert not [each for each in caplog.records if each.name == "asyncio"]


def test_an_idle_client_does_not_hold_up_a_stop(serve, pems):
    client = serve(**settings(pems))
    connection = connect(client, pems)
    connection.request("GET", "/v2")
    connection.getresponse().read()
    began = time.monotonic()
    run(client.server.frontends.stop(30))
    assert time.monotonic() - began < 10


def test_a_hand_over_loses_no_request_and_waits_for_no_handshake(serve, pems):
    client = serve(allow_grpc=False, **settings(pems))
    server, statuses, done = client.server, [], []

    def call():
        while not done:
            connection = connect(client, pems)
            connection.request("GET", "/v2")
            statuses.append(connection.getresponse().status)
            connection.close()

    callers = [background(call) for _ in range(4)]
    try:
        with client.socket():
            until(lambda: statuses)
            server.hand_over(1)
    finally:
        done.append(True)
    assert [each.result() for each in callers] == [None] * 4 and set(statuses) == {200}


def test_the_limits_hold_over_tls(repo, serve, pems):
    repo.each("m", io(dims=[-1]), "reply(Y=np.zeros(get(r)[0], np.int32))")
    limits = {"http_max_bytes_in_flight": 40 * 2**20, "client_timeout_secs": 3}
    client = serve(**settings(pems), **limits)

    def ask():
        connection, raw = connect(client, pems), {"Inference-Header-Content-Length": "0"}
        connection.request("POST", "/v2/models/m/infer", np.int32(8 * 2**20).tobytes(), raw)
        return connection.getresponse()

    unread = ask()
    assert (unread.status, ask().status) == (200, 503)
    until(lambda: ask().status == 200)
    with pytest.raises((OSError, http.client.IncompleteRead)):
        unread.read()

import socket

import pytest

from serve_app.core.errors import LoadError
from serve_app.frontends.ports import Endpoint, check_free, claim
from tests.support.client import free_ports


def test_a_port_admits_its_owners_replicas_and_nobody_else(tmp_path):
    endpoint = Endpoint("HTTP", "127.0.0.1", free_ports()["http_port"], shared=False)
    with (
        claim(endpoint, "ours", tmp_path),
        socket.create_server(("127.0.0.1", endpoint.port), reuse_port=True),
    ):
        claim(endpoint, "ours", tmp_path).close()
        claim(endpoint._replace(shared=True), "invited", tmp_path).close()
        for _ in range(2):
            with pytest.raises(LoadError, match=r"already in use.*--http-port"):
                claim(endpoint, "theirs", tmp_path)


def test_an_address_of_another_machine_is_named():
    with pytest.raises(LoadError, match=r"192\.0\.2\.1:8001.*--grpc-address"):
        check_free(Endpoint("gRPC", "192.0.2.1", 8001, shared=False))

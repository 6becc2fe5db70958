"""What a web page can make its visitor's browser do."""

import pytest

from tests.support.client import Client, given

BROWSER = {"User-Agent": "Mozilla/5.0"}
LOAD, INFER = "/v2/repository/models/m/load", "/v2/models/m/infer"
BODY = {"inputs": [given("X", "INT32", [1], [1])]}


@pytest.fixture
def start(repo, serve):
    repo.constant("m", 1)
    return lambda **settings: serve(model_control_mode="explicit", **settings)


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://127.0.0.1:1"])
def test_another_sites_page_cannot_load_a_model(start, origin):
    client = start()
    status, answer = client.call(LOAD, b"{}", {"Origin": origin, "Content-Type": "text/plain"})
    assert status == 403 and "--allow-origins" in answer["error"]
    assert client.index("m") == [""]


def test_the_servers_own_page_a_link_and_other_clients_get_in(start):
    client = start()
    own = {"Origin": f"http://127.0.0.1:{client.http_port}"}
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert client.call(LOAD, b"{}", BROWSER | own)[0] == 200
    assert client.call("/v2", None, BROWSER | link)[0] == 200
    assert client.call("/v2", None, BROWSER | link | {"Sec-Fetch-Dest": "script"})[0] == 403
    assert client.call("/v2", None, {"Host": "triton.internal"})[0] == 200


def test_a_name_that_was_pointed_at_loopback_is_refused_on_both_ports(start):
    client = start()
    rebound = BROWSER | {"Host": "evil.example", "Origin": "http://evil.example"}
    assert client.call(LOAD, b"{}", rebound)[0] == 403
    metrics = Client(client.metrics_port, None)
    assert metrics.raw("/status.json", None, BROWSER | {"Host": "evil.example"})[0].status == 403
    assert metrics.raw("/status.json", None, BROWSER | {"Host": "localhost:9"})[0].status == 200


def test_an_allowed_origin_gets_cors_even_on_an_error(start, tmp_path):
    (tmp_path / "keys").write_text("- {name: a, key: k}")
    client = start(allow_origins="https://App.example/", load_model="m", api_keys=tmp_path / "keys")
    page = {"Origin": "https://app.example"}
    with client.socket() as connection:
        head = f"OPTIONS {INFER} HTTP/1.1\r\nHost: localhost\r\nOrigin: https://app.example\r\n"
        connection.sendall(f"{head}Access-Control-Request-Headers: authorization\r\n\r\n".encode())
        answer = connection.recv(4096).decode()
    assert " 200 " in answer and "Access-Control-Allow-Headers: authorization" in answer
    for headers, status in ((page, 401), (page | {"Authorization": "Bearer k"}, 200)):
        response = client.raw(INFER, BODY, headers)[0]
        assert response.status == status
        assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"
    refused = client.raw(INFER, BODY, {"Origin": "https://app.example.evil.example"})[0]
    assert refused.status == 403 and "Access-Control-Allow-Origin" not in refused.headers

import base64
import hashlib
import queue
import re

import numpy as np
import openai
import pytest
import tritonclient.grpc as triton_grpc
from tritonclient.utils import InferenceServerException

from serve_app.config import api_keys
from serve_app.core.errors import LoadError
from tests.support.client import PROTOCOLS, Client, given, inputs, until
from tests.support.repository import io, tensor
from tests.support.telemetry import scrape

X = {"X": np.int32([1])}
KEYS = f"""
- {{name: ops, key: "sha256:{hashlib.sha256(b"root").hexdigest()}", admin: true}}
- name: team
  key: ${{TEAM_KEY}}
  models: [team-*]
- {{name: slow, key: drip, requests_per_second: 0.001}}
- {{name: prometheus, key: scrape, models: [], metrics: true}}
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "open-sesame")
    (tmp_path / "keys.yaml").write_text(KEYS)
    return tmp_path / "keys.yaml"


@pytest.fixture
def client(repo, serve, file):
    text = tensor("input", "text_input", "BYTES") + tensor("output", "text_output", "BYTES")
    for name in ("team-chat", "secret-chat"):
        answer = "reply(text_output=get(r, 'text_input'))"
        repo.each(name, text, answer, files={"serve.yaml": "openai: true"})
    repo.each("team-a", io(out="BYTES"), "reply(Y=np.array([r.parameters()], object))")
    repo.constant("secret", 2)
    settings = {"model_control_mode": "explicit", "load_model": "*", "allow_client_shm": True}
    return serve(api_keys=file, http_header_forward_pattern="auth", **settings)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_refusal_has_its_status(client, protocol):
    def status(model, headers):
        try:
            return client.infer(model, X, protocol, headers=headers) and "OK"
        except InferenceServerException as error:
            return error.status().removeprefix("StatusCode.")

    names = {"UNAUTHENTICATED": "401", "PERMISSION_DENIED": "403", "RESOURCE_EXHAUSTED": "429"}
    for model, headers, wanted in (
        ("team-a", None, "UNAUTHENTICATED"),
        ("team-a", bearer("wrong"), "UNAUTHENTICATED"),
        ("team-a", {"authorization": "Basic root"}, "UNAUTHENTICATED"),
        ("team-a", bearer("open-sesame"), "OK"),
        ("secret", bearer("open-sesame"), "PERMISSION_DENIED"),
        ("absent", bearer("open-sesame"), "PERMISSION_DENIED"),
        ("secret", {"authorization": "bearer  root"}, "OK"),
        ("secret", bearer("drip"), "OK"),
        ("secret", bearer("drip"), "RESOURCE_EXHAUSTED"),
    ):
        assert status(model, headers) == (
            wanted if protocol == "grpc" else names.get(wanted, wanted)
        )
    metric = scrape(client, bearer("scrape"))
    assert metric("manta_api_key_requests_total", key="team", outcome="forbidden") == 2
    assert metric("manta_api_key_requests_total", key="slow", outcome="rate_limited") == 1
    assert metric("manta_api_key_requests_total", outcome="unauthenticated") == 3
    assert 900 < int(client.raw("/v2", None, bearer("drip"))[0].headers["Retry-After"]) <= 1000


def test_only_the_servers_own_health_is_open(client):
    for route, (_, methods, _, category) in client.server.frontends.http_api._routes.items():
        path = route.replace("{model}", "secret").replace("{region}", "r")
        status = client.raw(path, None if b"GET" in methods else b"")[0].status
        assert status == (200 if category == "health" and path == route else 401), path
    with client.triton("grpc") as triton:
        assert triton.is_server_ready() and triton.is_model_ready("secret", headers=bearer("root"))
        with pytest.raises(InferenceServerException, match="needs an API key"):
            triton.is_model_ready("secret")
    client.server.loaded["secret", 1].scheduler.executions.stuck.add(object())
    client.server.plane.changed.notify()
    status, answer = client.call("/v2/health/ready")
    assert status != 200 and "secret" not in str(answer)


def test_a_key_sees_only_its_models(client):
    team = bearer("open-sesame")
    listings = ("/v2/models/stats", "/v2/models", "/v1/models", "/openapi.json")
    for path, body in (*((path, None) for path in listings), ("/v2/repository/index", b"")):
        seen = client.raw(path, body, team)[1]
        assert b"team-chat" in seen and b"secret" not in seen, path
        assert b"secret-chat" in client.raw(path, body, bearer("root"))[1]
    for route in ("", "/config", "/stats", "/trace/setting", "/versions/1/stats"):
        assert client.call(f"/v2/models/secret{route}", None, team)[0] == 403
    with client.triton("grpc") as triton:
        seen = str(triton.get_model_repository_index(team)) + str(
            triton.get_inference_statistics(headers=team)
        )
    assert "team-a" in seen and "secret" not in seen
    assert client.told("team-a", protocol="http", headers=team) == {}  # The key is not forwarded.


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v2/repository/models/team-a/load", b""),
        ("/v2/repository/models/team-a/unload", b""),
        ("/v2/logging", {"log_info": True}),
        ("/v2/trace/setting", {"trace_rate": "5"}),
        ("/v2/systemsharedmemory/unregister", b""),
    ],
)
def test_only_an_admin_changes_anything(client, path, body):
    assert [client.raw(path, body, bearer(x))[0].status for x in ("open-sesame", "root")] == [
        403,
        200,
    ]


def test_openais_client(client):
    for key, model, error in (
        ("wrong", "team-chat", openai.AuthenticationError),
        ("open-sesame", "secret-chat", openai.PermissionDeniedError),
        ("open-sesame", "team-x/secret-chat", openai.PermissionDeniedError),
    ):
        with client.openai(key) as api, pytest.raises(error):
            api.completions.create(model=model, prompt="a")
    with client.openai("drip") as api:
        assert api.completions.create(model="team-chat", prompt="a", n=2).choices[1].text == "a"
        with pytest.raises(openai.RateLimitError):
            api.completions.create(model="team-chat", prompt="a")


def test_a_stream_is_limited_and_ends_its_welcome_when_its_key_goes(client, file):
    def ask():
        triton.async_stream_infer("secret", inputs(triton_grpc, X))
        return str(errors.get(timeout=60))

    errors = queue.Queue()
    with client.triton("grpc") as triton:
        triton.start_stream(lambda result, error: errors.put(error), headers=bearer("drip"))
        assert ask() == "None" and "limited to 0.001" in ask()
        file.write_text("[]")
        until(lambda: "not valid" in ask())


def test_the_file_is_read_again_and_a_broken_edit_keeps_the_keys(client, file, caplog):
    def status(key):
        return client.raw("/v2", None, bearer(key))[0].status

    file.write_text("- name: new\n  key hunter2: [")
    until(lambda: "the earlier keys stay in use" in caplog.text)
    assert status("root") == 200 and "hunter2" not in caplog.text
    file.write_bytes(b"\xef\xbb\xbf# keys\r\n- name: new\r\n  key: fresh\t\r\n\r\n")
    until(lambda: status("fresh") == 200)
    assert status("root") == 401


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "must be a list"),
        ("- {name: a, key: hunter2}\n- {name: b, key: hunter2}", "entry 2: an earlier entry"),
        ("- {name: a, key: '${ABSENT}'}", "the variable ABSENT"),
        ("- {name: a, key: 'sha256:hunter2'}", "64 hexadecimal"),
        ("- {name: a, key: $hunter2}", "or a whole"),
        ("- {name: a, key: k, models: 'a, b'}", "models is a list"),
        ("- {name: a, key: ''}", "printable ASCII"),
        ("- {name: a, key: 007}", "key Input should be a valid string"),
        ("- {name: a, key:hunter2}", "none of name, key"),
        ("- name: a\n  key: hunter2\n  models:\n  # - m", "models is empty"),
        ("- name: a\n  key: hunter2\n  models: [*]", ":3: it is not valid YAML"),
    ],
)
def test_a_wrong_file_is_named_and_not_quoted(tmp_path, text, says):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(LoadError, match=says) as raised:
        api_keys.KeysFile(tmp_path / "keys").read()
    assert "hunter2" not in str(raised.value).replace(str(tmp_path), "")


def test_the_metrics_port_shows_a_key_what_it_may_see(client):
    port = Client(client.metrics_port, None)
    for model in ("team-a", "secret"):
        body = {"inputs": [given("quoted", "INT32", [1], [1])]}
        assert client.call(f"/v2/models/{model}/infer", body, bearer("root"))[0] == 400
    for path in ("/", "/metrics", "/status.json"):
        response = port.raw(path)[0]
        assert response.status == 401 and "Basic" in response.headers["WWW-Authenticate"]
    assert port.raw("/-/healthz")[0].status == 200
    in_a_browser = {"authorization": "Basic " + base64.b64encode(b"any:open-sesame").decode()}
    for path in ("/metrics", "/status.json"):
        seen = port.raw(path, None, in_a_browser)[1]
        assert b"team-a" in seen and not re.search(rb'secret|quoted|"ops"', seen), path
    assert b"quoted" in port.raw("/status.json", None, bearer("root"))[1]
    assert b'model="secret"' in port.raw("/metrics", None, bearer("scrape"))[1]
    assert client.call("/v2/models/secret", None, bearer("scrape"))[0] == 403


def test_of_many_keys_one_is_revoked_without_parsing_the_others(client, file, monkeypatch, caplog):
    def status(key):
        return client.raw("/v2", None, bearer(key))[0].status

    entries = [f"- name: user-{n}\n  key: {n:k>128}\n" for n in range(10_000)]
    file.write_text("".join(entries))
    assert file.stat().st_size > 2**20
    until(lambda: status(f"{77:k>128}") == 200)
    parsed, real = [], api_keys.load_yaml

    def noting(data, *args, **kwargs):
        parsed.append(data.replace(b"\n", b""))
        return real(data, *args, **kwargs)

    monkeypatch.setattr(api_keys, "load_yaml", noting)
    file.write_text("".join([*entries, "- {name: a, key: [}"]))
    until(lambda: ":20001: it is not valid YAML" in caplog.text)
    file.write_text("".join([*entries[:77], *entries[78:], "- {name: R &D, key: new}"]))
    until(lambda: status(f"{77:k>128}") == 401)
    assert status(f"{78:k>128}") == status("new") == 200 and max(map(len, parsed)) < 1000


def test_an_entry_follows_a_change_of_the_anchor_that_it_names(tmp_path):
    keys = api_keys.KeysFile(tmp_path / "keys")
    for model in ("a", "b", "b"):
        text = f"# Keys\n- {{name: x, key: x, models: &m [{model}]}}\n"
        text += "- {name: y, key: y, models: *m}"
        (tmp_path / "keys").write_text(text)
        assert [key.models for key in keys.read().values()] == [[model]] * 2

"""`manta status`, `load`, `unload` and `infer`."""

import json
import re

from tests.support.client import free_port, given
from tests.support.repository import io


def test_a_days_work(repo, serve, manta, tmp_path, monkeypatch):
    repo.each("double me", io(), "reply(Y=get(r) * 2)")
    repo.python("broken", io(), "1 / 0")
    (keys := tmp_path / "keys").write_text("[{name: me, key: k, admin: true}]")
    client = serve(model_control_mode="explicit", api_keys=keys)
    monkeypatch.setenv("MANTA_URL", f"127.0.0.1:{client.http_port}")
    assert "the variable MANTA_API_KEY" in manta("status").status
    monkeypatch.setenv("MANTA_API_KEY", "k")
    assert re.search(r"double me +1 +READY", manta("load", "double me").out)
    assert "ZeroDivisionError" in manta("load", "broken").status
    assert json.loads(manta("infer", "double me").out)["outputs"][0]["data"] == [2]
    (flat := tmp_path / "flat.json").write_text('{"X": 4}', "utf-16")
    assert json.loads(manta("infer", "double me", flat).out)["Y"] == 8
    flat.write_text(json.dumps({"inputs": [given("Z", "INT32", [1], [1])]}))
    assert "has no input 'Z'" in manta("infer", "double me", flat).status
    report = manta("status")
    assert report.status == 0 and re.search(r"double me +1 +READY +2 +0 +\d", report.out)
    assert re.search(r"broken +1 +UNAVAILABLE .*ZeroDivisionError", report.out)
    assert "has no model 'absent'" in manta("unload", "absent").status
    assert manta("unload", "double me").status == 0
    assert "unknown, or not loaded" in manta("infer", "double me").status


def test_a_stream_and_a_server_that_is_not_there(repo, serve, manta):
    send = "r.get_response_sender().send"
    twice = f"{send}(reply(Y=get(r))) or {send}(reply(Y=get(r) + 1), 1)"
    repo.each("m", io() + "model_transaction_policy { decoupled: true }", twice)
    lines = manta("infer", "m", "--url", f"http://127.0.0.1:{serve().http_port}/").out.splitlines()
    assert [json.loads(line)["Y"] for line in lines] == [1, 2]
    assert "no server answers" in manta("status", "--url", f"127.0.0.1:{free_port()}").status

"""Summaries, load times and trace files, which scripts and dashboards for Triton read."""

import json
import math

import numpy as np
import pytest

from serve_app.protocol import summaries
from tests.support.client import PROTOCOLS, until
from tests.support.pipelines import ensemble, step
from tests.support.repository import io
from tests.support.telemetry import scrape

X = {"X": np.int32([1])}


def test_the_load_time(repo, serve):
    repo.python("m", io(), "execute = None\ndef initialize(self, args): time.sleep(0.2)")
    assert scrape(serve())("nv_model_load_duration_secs", model="m", version="1") >= 0.2


def test_summaries_have_the_quantiles_of_a_window_and_the_totals_of_all_time(
    repo, serve, monkeypatch
):
    repo.each("m", io(), "(time.sleep(get(r)[0] / 1000), reply(Y=get(r)))[1]")
    assert scrape(serve())("nv_inference_request_summary_us_count") is None
    client = serve(metrics_config=["summary_latencies=true", "summary_quantiles=0.5:0.05,1:0"])
    for ms in (0, 0, 0, 300):
        client.infer("m", {"X": np.int32([ms])})
    metric, name = scrape(client), "nv_inference_compute_infer_summary_us"
    assert metric(name, quantile="0.5") < 290_000 < metric(name, quantile="1")
    assert metric(name, quantile="1") <= 1.03 * metric(f"{name}_sum")
    assert metric(f"{name}_sum") == metric("nv_inference_compute_infer_duration_us")
    assert f"# TYPE {name} summary" in metric.text
    monkeypatch.setattr(summaries, "_WINDOW_S", 0)
    later = scrape(client)
    assert math.isnan(later(name, quantile="0.5")) and later(f"{name}_count") == 4


def read(path, models):
    """Once a file has that many models' records: the head of each, with its timestamps."""
    until(lambda: path.exists() and path.read_text().count("model_name") == models, 30)
    records = json.loads(path.read_text())
    heads = {each["id"]: each | {"at": {}} for each in records if "model_name" in each}
    for record in records:
        heads[record["id"]]["at"] |= {x["name"]: x["ns"] for x in record.get("timestamps", ())}
    return [heads[id] for id in sorted(heads)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_trace_file(repo, serve, tmp_path, protocol):
    repo.each("m", io())
    ensemble(repo, "e", io(), step("m", "X", "Y"))
    (file := tmp_path / "trace.json").write_text("of an earlier run")
    client = serve(trace_config=[f"triton,file={file}", "level=TIMESTAMPS", "rate=2"])
    for number in range(4):
        client.infer("e", X, protocol, request_id=f"r{number}")
    outer, inner, *_ = found = read(file, 4)
    assert [(x["model_name"], x["request_id"]) for x in found[::2]] == [("e", "r1"), ("e", "r3")]
    assert inner["parent_id"] == outer["id"] and "parent_id" not in outer
    assert list(inner["at"].values()) == sorted(inner["at"].values()) and len(inner["at"]) == 7
    assert {"http": "HTTP_RECV_START", "grpc": "GRPC_WAITREAD_START"}[protocol] in outer["at"]
    settings = client.call("/v2/trace/setting")[1]
    assert (settings["trace_mode"], settings["trace_file"]) == ("triton", str(file))


def test_log_frequency_starts_numbered_files(repo, serve, tmp_path):
    repo.each("m", io())
    given = [f"triton,file={tmp_path}/t", "triton,log-frequency=2", "level=on", "rate=1"]
    client = serve(trace_config=given)
    for _ in range(5):
        client.infer("m", X)
    assert [len(read(tmp_path / f"t.{n}", count)) for n, count in enumerate([2, 2, 1])] == [2, 2, 1]

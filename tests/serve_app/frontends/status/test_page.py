"""The status page in a browser."""

import re
import time

import pytest

from tests.support.browser import Browser, needs_chromium
from tests.support.client import Client, until
from tests.support.local import run
from tests.support.pipelines import ensemble, step
from tests.support.repository import io, tensor
from tests.support.traffic import Traffic

pytestmark = [pytest.mark.slow, needs_chromium]

MARKUP = "<img src=x onerror=alert(1)>&amp;"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def visit(browser, client):
    url = f"http://127.0.0.1:{client.metrics_port}/"
    browser.open(url)
    until(lambda: browser.texts("#health") != ["connecting"])
    return url


def search(browser, text):
    browser.evaluate("document.getElementById('filter').select()")
    browser.call("Input.insertText", text=text)
    return browser.texts(".card:not([hidden]) .name")


def test_it_shows_models_under_traffic_and_keeps_their_names_as_text(repo, serve, browser):
    repo.each(MARKUP, io())
    repo.each("join", io() + tensor("input", "Z"))
    steps = step("join", {"X": MARKUP, "Z": "X"}, "Y"), step(MARKUP, "X", MARKUP)
    ensemble(repo, "pipeline", io(), *steps)
    repo.python("unsound", io(), f"raise ValueError({MARKUP!r})")
    client = serve(exit_on_error=False)
    with Traffic(client, "pipeline", clients=1, protocols=["http"]):
        url = visit(browser, client)
        until(lambda: all(re.match(r"[1-9]", text) for text in browser.texts(".rate b")))
        assert all(re.fullmatch(r"[\d.]+ m?s", x) for x in browser.texts(".latency b, .queue b"))
        assert browser.texts(".batch b") == ["1"] * 3

    assert browser.texts(".name") == [MARKUP, "join", "pipeline", "unsound"]
    assert browser.texts(".card .state") == ["ready", "ready", "ready", "failed"]
    assert MARKUP in browser.texts(".reason")[-1]
    assert browser.texts(".about")[1] == "python · 1 replica on localhost"
    assert len(browser.texts(".line[d^=M]")) == 12

    assert browser.texts(".graph .step title") == [MARKUP, "join"]
    assert browser.texts(".graph :is(.end, .tensor) title") == ["X", MARKUP, "Y"]
    report = Client(client.metrics_port, None).call("/status.json")[1]
    assert browser.texts("pre") == [report["models"][2]["curl"]]
    browser.evaluate("document.querySelector('summary').click()")
    until(lambda: browser.texts("pre")[0] == report["models"][0]["curl"])
    assert browser.texts("main img") == []

    browser.resize(360, 700)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert search(browser, "FAILED") == ["unsound"]
    assert search(browser, "ready pipe") == ["pipeline"]
    assert search(browser, "absent") == []
    assert browser.texts("#empty:not([hidden])") == ["No model matches."]
    assert browser.errors == []
    assert all(each.startswith(url) for each in browser.requests)


def test_it_says_when_the_server_is_gone_and_rests_while_hidden(repo, serve, browser):
    repo.constant("one", 1)
    client = serve()
    visit(browser, client)
    run(client.server.frontends.stop(0))
    until(lambda: browser.texts("#health") == ["no answer"])
    assert "What is below is from" in browser.texts(".stale #problem:not([hidden])")[0]

    browser.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    client.server.hand_over()
    asked = browser.requests
    time.sleep(1.2)
    assert browser.requests == asked
    browser.evaluate("delete document.hidden")
    until(lambda: browser.texts("#health, #problem:not([hidden])") == ["ready"])


def test_it_says_when_it_is_restricted(repo, serve, browser):
    repo.constant("one", 1)
    client = serve(http_restricted_api="statistics:admin-key=s3cret")
    visit(browser, client)
    assert browser.texts("#health, .card") == ["restricted"]
    assert "'admin-key'" in browser.texts("#problem:not([hidden])")[0]
    page = Client(client.metrics_port, None).raw("/")[0]
    assert "default-src 'none'" in page.getheader("Content-Security-Policy")

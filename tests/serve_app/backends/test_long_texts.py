"""A text costs what the model can use of it, and gets the answer that its library gives."""

import itertools
import json

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from serve_app.backends.huggingface.long_texts import shortened, shortened_pair
from serve_app.core.errors import RequestError
from tests.support.client import background, until
from tests.support.telemetry import statistics
from tests.sweep.huggingface import save
from tests.sweep.tiny_models import byte_tokenizer, tiny_model

STORY = "".join(f"{number} rays crossed the reef. " for number in range(1500))
HUGE = STORY * 110


@pytest.fixture
def tokenized(monkeypatch):
    """The most characters that a tokenizer was given at once."""
    lengths, kind = [0], transformers.TokenizersBackend
    real = kind._encode_plus

    def noting(self, text, *args, **kwargs):
        lengths.append(len(str(text)) + len(str(kwargs.get("text_pair"))))
        return real(self, text, *args, **kwargs)

    monkeypatch.setattr(kind, "_encode_plus", noting)
    return lambda: max(lengths)


def saved(repo, name, side="right", **settings):
    folder = repo.add("m")
    folder.mkdir()
    model = tiny_model(getattr(transformers, name), 96, **settings)
    return str(save(folder, model, byte_tokenizer(model_max_length=96, truncation_side=side)))


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_embedding(repo, serve, tokenized, side):
    path, text = saved(repo, "BertModel", side), STORY + HUGE + STORY
    client = serve()
    answer = client.call("/v1/embeddings", {"model": "m", "input": [text, "Hi"]})[1]
    assert 0 < tokenized() < 10_000
    wanted = SentenceTransformer(path).encode([STORY, "Hi"])
    assert np.allclose([each["embedding"] for each in answer["data"]], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("query", "document"),
    [("reef", STORY), (STORY, "reef"), *itertools.product([STORY[:999], STORY[1:1001]], repeat=2)],
    ids=lambda text: str(len(text)),
)
def test_a_pair(repo, serve, query, document):
    path = saved(repo, "BertForSequenceClassification", id2label={0: "a"}, label2id=None)
    body = {"model": "m", "query": query, "documents": [document]}
    (result,) = serve().call("/v1/rerank", body)[1]["results"]
    wanted = CrossEncoder(path).predict([(query, document)])[0]
    assert result["relevance_score"] == pytest.approx(wanted, abs=1e-6)


def test_a_pair_of_long_texts_is_cut_on_both_sides():
    first, second = shortened_pair((STORY, HUGE), 96, len, keeps_end=False)
    assert 96 < len(first) < len(second) < 2000 and HUGE.startswith(second)
    with pytest.raises(RequestError, match="only one text"):
        shortened_pair((HUGE, HUGE), 96, len, keeps_end=False)


def test_a_prompt_is_refused_by_its_start(repo, serve, tokenized):
    path = saved(repo, "LlamaForCausalLM")
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    repo.add("m", None, {f"{path}/chat_template.jinja": template})
    client = serve()
    for route, body in (
        ("completions", {"prompt": HUGE}),
        ("chat/completions", {"messages": [{"role": "user", "content": HUGE}]}),
    ):
        status, answer = client.call(f"/v1/{route}", {"model": "m"} | body)
        assert status == 400 and "maximum context length is 96" in answer["error"]["message"]
    assert 0 < tokenized() < 10_000


def test_a_text_with_almost_no_tokens_is_refused():
    with pytest.raises(RequestError, match="too few tokens"):
        shortened(" " * 2**22 + "a", 256, lambda text: len(text.split()))


def test_many_texts_let_a_small_request_in_and_stop_with_their_client(repo, serve):
    path, texts = saved(repo, "BertModel"), [STORY[n : n + 1 + n % 90] for n in range(2048)]
    client = serve()
    answer = client.call("/v1/embeddings", {"model": "m", "input": texts})[1]
    wanted = SentenceTransformer(path).encode(texts)
    assert np.allclose([each["embedding"] for each in answer["data"]], wanted, atol=1e-4)
    counts = statistics(client, "m")
    assert counts["inference_stats"]["success"]["count"] == 1 and counts["execution_count"] > 2

    scheduler = client.server.loaded["m", 1].scheduler
    instance, body = scheduler.borrow_instance(), json.dumps({"model": "m", "input": texts})
    with client.socket() as connection:
        head = f"POST /v1/embeddings HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        until(lambda: scheduler.pending == 1)
        small = background(client.call, "/v1/embeddings", {"model": "m", "input": "a"})
        until(lambda: scheduler.pending == 2)
        assert [request.rows for request in scheduler.queued] == [32, 1]
    until(lambda: scheduler.pending == 1)
    scheduler.return_instance(instance)
    assert small.result(60)[0] == 200
    assert statistics(client, "m")["execution_count"] == counts["execution_count"] + 1

"""Real vLLM, on the CPU or a GPU: `make test-vllm`. Its file name keeps it out of `make test`."""

import json

import openai
import pytest

from tests.support import hub
from tests.support.client import background, until
from tests.support.processes import MantaServe
from tests.support.repository import Repository

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("models"))
    arguments = {"model": hub.fetch(SMOLLM), "dtype": "float32", "max_model_len": 512}
    arguments |= {
        "enforce_eager": True,
        "gpu_memory_utilization": 0.2,
        "disable_log_requests": True,
    }
    files = {"1/model.json": json.dumps(arguments), "serve.yaml": "tool_call_parser: hermes"}
    repo.add("llm", 'backend: "vllm"\ninstance_group [{ count: 1 kind: KIND_MODEL }]', files)
    with MantaServe(repo.path) as server:
        server.await_output("Serving HTTP")
        yield server.client


@pytest.fixture
def chat(client):
    with client.openai() as api:
        yield lambda **more: api.chat.completions.create(
            **{"model": "llm", "messages": QUESTION, "temperature": 0} | more
        )


def test_tritons_requests(client):
    body = {"text_input": "One, two,", "parameters": {"stream": False, "temperature": "0"}}
    whole = client.call("/v2/models/llm/generate", body)[1]["text_output"]
    assert whole.startswith("One, two, three")
    body["parameters"] |= {"stream": True, "return_num_output_tokens": True}
    data = client.raw("/v2/models/llm/generate_stream", body)[1]
    events = [json.loads(event[6:]) for event in data.split(b"\n\n")[:-1]]
    assert "One, two," + "".join(event["text_output"] for event in events) == whole
    assert sum(event["num_output_tokens"] for event in events) == 16
    sampling = json.dumps({"n": 2, "logprobs": 1, "max_tokens": 3, "ignore_eos": True})
    body = {"text_input": "a", "sampling_parameters": sampling, "return_logprobs": True}
    answer = client.call("/v2/models/llm/generate", body)[1]
    assert len(answer["text_output"]) == 2 and len(json.loads(answer["logprobs"][0])) == 3
    status, answer = client.call("/v2/models/llm/generate", {"text_input": "a", "temprature": 1})
    assert status == 400 and "did you mean 'temperature'" in answer["error"]


def test_chats(chat):
    answers = [call.result() for call in [background(chat) for _ in range(3)]]
    assert {x.choices[0].message.content for x in answers} == {"The capital of France is Paris."}
    assert answers[0].choices[0].finish_reason == "stop" and answers[0].usage.prompt_tokens == 37
    text = "".join(x.choices[0].delta.content for x in chat(stream=True, stop=" is"))
    assert text == "The capital of France"
    one, other = (chat(temperature=1.5, seed=7, max_tokens=9).choices[0] for _ in range(2))
    assert one.message.content == other.message.content
    with pytest.raises(openai.BadRequestError, match="context"):
        chat(messages=[{"role": "user", "content": "word " * 900}])


def test_structured_output_and_tools(chat):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert json.loads(chat(response_format=format).choices[0].message.content)["city"] == "Paris"
    for choice in ({"type": "function", "function": {"name": "weather"}}, "required"):
        call = chat(tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls[0].function
        assert call.name == "weather" and json.loads(call.arguments).keys() == {"city"}
    assert chat(tools=TOOLS).choices[0].message.content == "The capital of France is Paris."


def test_the_engines_parser_finds_a_call(client):
    """This model never calls a tool by itself, so it is made to write a call in Hermes's form."""
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>'
    sampling = {"structured_outputs": json.dumps({"choice": [text]}), "max_tokens": 99}
    body = {"text_input": "", "chat": json.dumps({"messages": QUESTION, "tools": TOOLS})}
    body["sampling_parameters"] = json.dumps(sampling)
    answer = client.call("/v2/models/llm/generate", body)[1]
    assert json.loads(answer["tool_calls"]) == [["weather", '{"city": "Lima"}']]


def test_a_client_that_hangs_up_stops_the_generation(client, chat):
    def failures():
        (stats,) = client.call("/v2/models/llm/stats")[1]["model_stats"]
        return stats["inference_stats"]["fail"]["count"]

    before = failures()
    with chat(stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    until(lambda: failures() > before, 20)

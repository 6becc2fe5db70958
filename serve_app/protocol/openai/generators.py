"""The requests that a completion becomes, and what their responses add to it.

A model that Manta runs on an engine has the tensors of Triton's vLLM backend. Any other model
is reached through the mapping in its `serve.yaml`.
"""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from serve_app.config.route_options import SAMPLING, OpenAiMapping
from serve_app.config.signature import TensorSpec
from serve_app.core import offload, values
from serve_app.core.errors import Code, RequestError, describe
from serve_app.core.messages import Request, Response
from serve_app.core.stop_strings import StopStrings
from serve_app.core.tensors import Array, read, strings
from serve_app.protocol import json_text
from serve_app.protocol.openai.bodies import unsupported
from serve_app.protocol.openai.errors import ParameterError
from serve_app.protocol.openai.prompts import Chat, Completion, Prompt
from serve_app.routing.served_model import ServedModel

_COMPLETION_TOKENS = 16
"""OpenAI's default for a completion. A chat has no limit but the context."""
_SWITCHES = ("finish_reason", "num_input_tokens", "num_output_tokens")
_ASKS_NOTHING = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "min_p": 0}


@dataclass
class Answer:
    """One of a completion's choices, and the request that generates it."""

    request: Request
    output: str = "text_output"
    stops: StopStrings | None = None
    """Those that the model does not apply itself."""
    prompt_tokens: int | None = None
    tokens: int | None = None
    finish_reason: str | None = None
    tool_calls: list[list[str]] = field(default_factory=list)
    is_done: bool = False

    def take(self, response: Response) -> str:
        """Note a response, and give the text that it adds."""
        outputs = {name: read(tensor).reshape(-1) for name, tensor in response.outputs.items()}
        text = b"".join(outputs.get(self.output, ())).decode(errors="replace")
        if len(outputs.get("num_input_tokens", ())):
            self.prompt_tokens = int(outputs["num_input_tokens"][0])
        if "num_output_tokens" in outputs:
            self.tokens = (self.tokens or 0) + int(outputs["num_output_tokens"].sum())
        if b"length" in list(outputs.get("finish_reason", ())):
            self.finish_reason = "length"
        if "tool_calls" in outputs and self.stops is None:
            self.tool_calls = json.loads(outputs["tool_calls"][0])
        self.is_done = response.final
        if self.stops is not None:
            text = self.stops.feed(text, response.final)
            if self.stops.found:
                self.is_done, self.finish_reason = True, "stop"
        if self.is_done:
            self.finish_reason = self.finish_reason or ("tool_calls" if self.tool_calls else "stop")
        return text


def answers_for(body: Chat | Completion, model: ServedModel) -> list[Answer]:
    """An answer for each prompt and each of its `n` choices. Raises RequestError."""
    sampling, mapping = body.sampling(), model.options and model.options.openai
    prompts = [body.conversation()] if isinstance(body, Chat) else body.prompts()
    answers = []
    for prompt in prompts:
        for index in range(body.n):
            own = sampling | ({"seed": sampling["seed"] + index} if "seed" in sampling else {})
            if mapping:
                request = _mapped(model, mapping, prompt, own, body.stream)
                answers.append(Answer(request, mapping.output, StopStrings(body.stops)))
            else:
                answers.append(Answer(_for_engine(prompt, own, body.stream)))
            model.signature.check_tensors(answers[-1].request)
    return answers


def _for_engine(prompt: Prompt | dict[str, Any], sampling: dict[str, Any], stream: bool) -> Request:
    most = None if isinstance(prompt, dict) else _COMPLETION_TOKENS
    inputs: dict[str, Any] = {f"return_{name}": np.ones(1, bool) for name in _SWITCHES}
    inputs["exclude_input_in_output"] = np.ones(1, bool)
    inputs["stream"] = np.array([stream])
    inputs["sampling_parameters"] = _one_text(json_text.encode({"max_tokens": most} | sampling))
    inputs["text_input"] = _one_text(prompt.encode() if isinstance(prompt, str) else b"")
    if isinstance(prompt, dict):
        inputs["chat"] = _one_text(json_text.encode(prompt))
    elif isinstance(prompt, list):
        inputs["input_ids"] = np.array(prompt, np.int64)
    return Request(inputs)


def _one_text(data: bytes) -> Array:
    return strings([data], [1])


def _mapped(
    model: ServedModel,
    mapping: OpenAiMapping,
    prompt: Prompt | dict[str, Any],
    sampling: dict[str, Any],
    stream: bool,
) -> Request:
    specs, gives = model.signature.inputs, model.signature.outputs
    for name, tensors in ((mapping.input, specs), (mapping.output, gives)):
        if name not in tensors or tensors[name].datatype != "BYTES":
            cause = f"the openai mapping of {model.name!r} names {name!r}"
            raise RequestError(f"{cause}, which is no tensor of strings there", Code.INTERNAL)
    if isinstance(prompt, list):
        raise unsupported("prompt", " as tokens by this model")
    text = prompt if isinstance(prompt, str) else _rendered(mapping.chat_template, prompt)
    request = Request({mapping.input: _tensor(specs[mapping.input], text)})
    targets = {name: name for name in SAMPLING if name in specs} | mapping.parameters
    if "stream" in targets:
        sampling = sampling | {"stream": stream}
    for name, value in sampling.items():
        target = targets.get(name, "")
        if target in specs:
            request.inputs[target] = _tensor(specs[target], value)
        elif target:
            request.parameters[target] = json.dumps(value) if name == "stop" else value
        elif name != "stop" and value != _ASKS_NOTHING.get(name):
            name = "response_format" if name == "structured_outputs" else name
            raise unsupported(name, " by this model: its openai mapping lacks it")
    for name in _SWITCHES:
        if spec := specs.get(f"return_{name}"):
            request.inputs[spec.name] = _tensor(spec, True)
    return request


def _tensor(spec: TensorSpec, value: Any) -> Array:
    items = value if isinstance(value, list) else [value]
    shape = [*[1] * (len(spec.shape) - 1), len(items)]
    return values.from_json(spec.name, spec.dtype, shape, items)


def _rendered(template: str, chat: dict[str, Any]) -> str:
    if extra := chat.keys() - {"messages"}:
        raise unsupported(min(extra), " by this model")
    if len(chat["messages"]) > 100:
        offload.leave_loop()
    try:
        return str(_compiled(template).render(chat, add_generation_prompt=True))
    except Exception as error:  # A template may raise anything.
        raise ParameterError("messages", f"the chat template refused: {describe(error)}") from None


@functools.lru_cache(maxsize=256)
def _compiled(template: str) -> Any:
    """With the settings of Transformers, so that a model's own template can be pasted."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return environment.from_string(template)

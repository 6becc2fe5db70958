"""The bodies of `/v1/completions` and `/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from serve_app.config.route_options import SAMPLING
from serve_app.protocol.openai.bodies import Body, unsupported
from serve_app.protocol.openai.errors import ParameterError

_MOST_ANSWERS = 128
_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=1000)]
_Token = Annotated[int, Meta(ge=0, le=2**31)]
Prompt = str | list[int]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False, None] = None


class _Schema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str = ""
    description: str | None = None
    strict: bool | None = None


class _ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Generation(Body, kw_only=True):
    """What both routes take. `top_k`, `min_p`, `repetition_penalty` and `ignore_eos` are vLLM's."""

    max_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    n: Annotated[int, Meta(ge=1, le=_MOST_ANSWERS)] = 1
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    logit_bias: dict[str, float] | None = None
    ignore_eos: bool | None = None
    response_format: _ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    task: ClassVar[str] = "generation"

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def sampling(self) -> dict[str, Any]:
        """The parameters that were given, under vLLM's names, without those that ask nothing."""
        if self.stream_options and not self.stream:
            raise ParameterError("stream_options", "stream_options needs stream to be true")
        names = (*SAMPLING, "logit_bias", "ignore_eos")
        given = {name: getattr(self, name) for name in names if name != "stream"}
        given["stop"] = self.stops
        for name in ("stop", "logit_bias", "ignore_eos", "frequency_penalty", "presence_penalty"):
            given[name] = given[name] or None
        if given["top_p"] == 0:  # OpenAI takes it for the likeliest token.
            given["top_p"] = 1e-9
        if self.response_format and self.response_format.type == "json_object":
            given["structured_outputs"] = {"json_object": True}
        elif self.response_format and self.response_format.type == "json_schema":
            if self.response_format.json_schema is None:
                raise ParameterError("response_format", "response_format needs a json_schema")
            given["structured_outputs"] = {"json": self.response_format.json_schema.schema}
        return {name: value for name, value in given.items() if value is not None}


class Completion(Generation, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False

    neutral: ClassVar = {"best_of": [1], "suffix": [""], "logprobs": []}

    def prompts(self) -> list[Prompt]:
        given = self.prompt
        many = [given] if isinstance(given, str) or (given and type(given[0]) is int) else given
        try:
            prompts = msgspec.convert(many, list[str | list[_Token]])
        except msgspec.ValidationError:
            forms = "a string, a list of tokens, or a list of either"
            raise ParameterError("prompt", f"prompt must be {forms}") from None
        if not 1 <= len(prompts) * self.n <= _MOST_ANSWERS:
            raise ParameterError("prompt", f"a request is for 1 to {_MOST_ANSWERS} answers")
        if self.echo and not all(isinstance(each, str) for each in prompts):
            raise unsupported("echo", " for a prompt of tokens")
        return prompts


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: str | None = None


class _Tool(msgspec.Struct, omit_defaults=True):
    """A tool, a call of one, or the choice of one."""

    type: Literal["function"]
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class Chat(Generation, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, bool | int | float | str] | None = None

    neutral: ClassVar = {"logprobs": [False], "top_logprobs": [0], "store": [False]}
    neutral |= {"modalities": [["text"]], "service_tier": ["auto"]}

    def sampling(self) -> dict[str, Any]:
        most = self.max_completion_tokens
        return super().sampling() | ({"max_tokens": most} if most else {})

    def conversation(self) -> dict[str, Any]:
        """The chat with plain text in each message, as templates expect it."""
        if self.tool_choice not in (None, "none", "auto") and not self.tools:
            raise ParameterError("tool_choice", "tool_choice needs tools")
        if self.tools and not self.parallel_tool_calls:
            raise unsupported("parallel_tool_calls", " as false")
        for index, message in enumerate(self.messages):
            where = f"messages[{index}].content"
            if message.content is None and not message.tool_calls:
                raise ParameterError(where, f"{where} is missing")
            if isinstance(message.content, list):
                if others := {part.type for part in message.content} - {"text"}:
                    raise unsupported(where, f" with a part of type {min(others)[:50]!r}")
                texts = [part.text for part in message.content if part.text is not None]
                if len(texts) < len(message.content):
                    raise ParameterError(where, f"a part of {where} has no text")
                message.content = "\n".join(texts)
            message.content = message.content or ""
            message.role = "system" if message.role == "developer" else message.role
        names = ("messages", "tools", "tool_choice", "chat_template_kwargs")
        return {name: msgspec.to_builtins(x) for name in names if (x := getattr(self, name))}

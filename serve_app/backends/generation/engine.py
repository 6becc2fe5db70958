"""What the backend asks of an engine that generates text for many requests at once."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol

from serve_app.backends.huggingface.long_texts import shortened
from serve_app.core.errors import RequestError


@dataclass
class Generation:
    prompt: str | list[int]
    sampling: dict[str, Any]
    """Under vLLM's names. A `max_tokens` of None means as many as the context has room for."""
    images: list[Any] = field(default_factory=list)


@dataclass
class Choice:
    """What one of a request's answers has gained since the last step."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[Any] | None = None


@dataclass
class Step:
    choices: list[Choice]
    prompt_tokens: int
    is_last: bool


class Engine(Protocol):
    """Its coroutines all run on one event loop. They raise RequestError for what it cannot do."""

    tokenizer: Any
    has_structured_output: bool
    context_length: int

    async def start(self) -> None: ...

    def generate(self, generation: Generation) -> AsyncGenerator[Step]:
        """Closing this early stops the work."""

    def tool_parser(self, tools: list[Any]) -> "ToolParser":
        """What finds calls of these tools in the model's text."""

    def is_ready(self) -> bool: ...

    async def stop(self) -> None: ...


ToolCall = tuple[str, str]
"""A function's name, and its arguments as JSON."""


class ToolParser(Protocol):
    def __call__(self, text: str) -> tuple[str, list[ToolCall]]:
        """The text that is no call, and the calls."""


def refuse_long_prompt(engine: Engine, text: str) -> None:
    """Raise RequestError for a text far longer than the context. Only its start is tokenized."""

    def count(part: str) -> int:
        return len(engine.tokenizer.encode(part, add_special_tokens=False))

    if shortened(text, engine.context_length, count) is not text:
        cause = f"the maximum context length is {engine.context_length} tokens"
        raise RequestError(f"{cause}, but the prompt has more")

"""A chat as an engine takes it: the model's own template, and the ways to call tools."""

import inspect
import json
from typing import Any

from serve_app.backends.generation.engine import (
    Engine,
    Generation,
    ToolCall,
    ToolParser,
    refuse_long_prompt,
)
from serve_app.core.errors import RequestError, describe, quote

_MARKER = "manta ray"


def prepare_chat(engine: Engine, chat: Any, generation: Generation) -> ToolParser | None:
    """Give a generation the prompt of a chat, which has OpenAI's `messages`, `tools` and so on.

    If the answer may be a call of a tool, this returns what finds it.
    """
    if not isinstance(chat, dict) or not isinstance(chat.get("messages"), list):
        raise RequestError("input 'chat' must be a JSON object with a list of messages")
    if not engine.tokenizer.chat_template:
        raise RequestError("this model has no chat template; use /v1/completions")
    tools, choice = chat.get("tools") or [], chat.get("tool_choice") or "auto"
    parser = _tool_parser(engine, tools, choice, generation) if tools else None
    variables = chat.get("chat_template_kwargs") or {}
    own = inspect.signature(engine.tokenizer.apply_chat_template).parameters.keys()
    if taken := own & set(variables):  # One of them would replace the template.
        raise RequestError(f"chat_template_kwargs cannot have {min(taken)!r}")
    if not all(map(_is_text, chat["messages"])):
        raise RequestError("a message of input 'chat' must be an object whose content is text")
    in_parts = _needs_parts(engine.tokenizer)
    try:
        text = engine.tokenizer.apply_chat_template(
            [_for_template(message, in_parts) for message in chat["messages"]],
            tools=tools if parser else None,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
    except Exception as error:  # A template may raise anything.
        raise RequestError(f"the model's chat template refused: {describe(error)}") from None
    refuse_long_prompt(engine, text)
    # The template has written the special tokens.
    generation.prompt = engine.tokenizer.encode(text, add_special_tokens=False)
    return parser


def _is_text(message: Any) -> bool:
    match message:
        case {"content": list(parts)}:
            return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)
    return isinstance(message, dict) and isinstance(message.get("content"), str | None)


def _needs_parts(tokenizer: Any) -> bool:
    """The template of a multimodal model may read only lists of parts, and drop a plain string."""

    def shows(content: Any) -> bool:
        try:
            chat = [{"role": "user", "content": content}]
            return _MARKER in tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception:  # A template may raise anything.
            return False

    return not shows(_MARKER) and shows([{"type": "text", "text": _MARKER}])


def _for_template(message: dict[str, Any], in_parts: bool) -> dict[str, Any]:
    """OpenAI gives the arguments of an earlier call as JSON, and templates expect an object."""
    for call in message.get("tool_calls") or ():
        call["function"]["arguments"] = json.loads(call["function"].get("arguments") or "{}")
    if in_parts and isinstance(message.get("content"), str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _tool_parser(
    engine: Engine, tools: list[Any], choice: Any, generation: Generation
) -> ToolParser | None:
    """A call that must be made is forced through structured output, and needs no parser."""
    if choice == "none":
        return None
    if choice == "auto" or not engine.has_structured_output:
        return engine.tool_parser(tools)
    if "structured_outputs" in generation.sampling:
        raise RequestError("response_format cannot go with a tool_choice that forces a call")
    anything: Any = {"type": "object", "properties": {}}
    schemas = {x["function"]["name"]: x["function"].get("parameters") or anything for x in tools}
    if choice == "required":
        definitions = {k: v for each in schemas.values() for k, v in each.get("$defs", {}).items()}
        one_call = {"anyOf": [_call_schema(name, schema) for name, schema in schemas.items()]}
        calls = {"type": "array", "minItems": 1, "items": one_call, "$defs": definitions}
        generation.sampling["structured_outputs"] = {"json": calls}
        return _listed_calls
    name = choice["function"]["name"]
    if name not in schemas:
        raise RequestError(f"tool_choice names {quote(name)}, which is not among the tools")
    generation.sampling["structured_outputs"] = {"json": schemas[name]}
    return lambda text: ("", [(name, text)])


def _call_schema(name: str, arguments: Any) -> dict[str, Any]:
    properties = {"name": {"enum": [name]}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _listed_calls(text: str) -> tuple[str, list[ToolCall]]:
    try:
        return "", [(call["name"], json.dumps(call["arguments"])) for call in json.loads(text)]
    except ValueError:  # It ran out of tokens.
        return text, []

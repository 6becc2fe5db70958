"""vLLM as an engine, and Triton's vLLM backend, whose `model.json` has the engine's arguments."""

import dataclasses
import json
import os
import typing
import uuid
from collections.abc import AsyncGenerator
from typing import Any

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # This process has threads.

import vllm
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from serve_app.backends.base import Backend, Context
from serve_app.backends.generation.backend import GenerationBackend
from serve_app.backends.generation.engine import Choice, Generation, Step, ToolCall, ToolParser
from serve_app.config.setting_lists import SWITCHES
from serve_app.config.strict import suggest
from serve_app.core.errors import LoadError, RequestError, describe, quote
from serve_app.core.log import logger

_ADAPTERS_FILE = "multi_lora.json"
_GONE = ("disable_log_requests", "swap_space")
"""Arguments that Triton's samples had, and that vLLM has dropped."""
_SAMPLING = {
    name: kind for name, kind in vllm.SamplingParams.__annotations__.items() if name[0] != "_"
}


def open_model(context: Context) -> Backend:
    arguments = json.loads(context.file.read_bytes())
    adapters = {}
    if str(arguments.get("enable_lora")).lower() == "true":
        arguments["enable_lora"] = True
        try:
            adapters = json.loads((context.version_directory / _ADAPTERS_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise LoadError(f"enable_lora needs {_ADAPTERS_FILE}: {error}") from None
    elif "enable_lora" in arguments:
        arguments["enable_lora"] = False
    known = {field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)}
    for name in sorted(arguments.keys() - known):
        cause = f"{context.file}: vLLM {vllm.__version__} has no argument {quote(name)}"
        if name not in _GONE:
            raise LoadError(cause + suggest(name, known))
        logger.warning("%s, so it has no effect", cause)
        del arguments[name]
    if "model" in arguments and os.path.isdir(
        own := context.version_directory / arguments["model"]
    ):
        arguments["model"] = str(own)
    return GenerationBackend(context, VllmEngine(context, arguments, adapters))


class VllmEngine:
    has_structured_output = True

    def __init__(
        self, context: Context, arguments: dict[str, Any], adapters: dict[str, str]
    ) -> None:
        self._arguments = {"trust_remote_code": context.options.trust_remote_code} | arguments
        self._parser_name = context.options.tool_call_parser
        self._adapters = {
            name: LoRARequest(name, number, path)
            for number, (name, path) in enumerate(adapters.items(), 1)
        }
        self._engine: Any = None

    async def start(self) -> None:
        if self._parser_name:
            from vllm.tool_parsers import ToolParserManager

            known = ToolParserManager.list_registered()
            if self._parser_name not in known:
                raise LoadError(f"vLLM has no tool_call_parser {self._parser_name!r}: {known}")
            self._parser_class = ToolParserManager.get_tool_parser(self._parser_name)
        self._engine = AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(**self._arguments))
        self.tokenizer = self._engine.get_tokenizer()
        self.context_length: int = self._engine.model_config.max_model_len

    async def generate(self, generation: Generation) -> AsyncGenerator[Step]:
        adapter = self._adapter(generation.sampling.pop("lora_name", None))
        sampling = _sampling_params(generation.sampling)
        key = "prompt" if isinstance(generation.prompt, str) else "prompt_token_ids"
        prompt: dict[str, Any] = {key: generation.prompt}
        if generation.images:
            prompt["multi_modal_data"] = {"image": generation.images}
        results = None
        try:
            (rendered,) = await self._engine.renderer.render_cmpl_async([prompt])
            id = uuid.uuid4().hex
            results = self._engine.generate(rendered, sampling, id, lora_request=adapter)
            async for result in results:
                choices = [Choice() for _ in range(sampling.n)]
                for output in result.outputs:
                    choices[output.index] = _choice(output)
                yield Step(choices, len(result.prompt_token_ids), result.finished)
        except Exception as error:
            if isinstance(error, ValueError) or "Validation" in type(error).__name__:
                raise RequestError(str(error)) from None
            raise
        finally:
            if results is not None:
                await results.aclose()  # This aborts a request that is not finished.

    def _adapter(self, name: Any) -> Any:
        if name is not None and str(name) not in self._adapters:
            raise RequestError(f"lora_name {quote(name)} is none of {list(self._adapters)}")
        return self._adapters.get(str(name))

    def tool_parser(self, tools: list[Any]) -> ToolParser:
        if not self._parser_name:
            needs = "needs `tool_call_parser` in the model's serve.yaml"
            raise RequestError(
                f"tools with tool_choice auto {needs}, such as hermes or llama3_json"
            )
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        request = ChatCompletionRequest(messages=[], tools=tools)
        parser = self._parser_class(self.tokenizer, request.tools)

        def parse(text: str) -> tuple[str, list[ToolCall]]:
            found = parser.extract_tool_calls(text, request)
            calls = [(call.function.name, call.function.arguments) for call in found.tool_calls]
            return found.content or "", calls

        return parse

    def is_ready(self) -> bool:
        return not self._engine.errored

    async def stop(self) -> None:
        if self._engine is not None:
            self._engine.shutdown()


def _sampling_params(given: dict[str, Any]) -> Any:
    values: dict[str, Any] = {}
    try:
        for name, value in given.items():
            if name not in _SAMPLING:
                hint = suggest(name, _SAMPLING)
                raise RequestError(f"vLLM has no sampling parameter {quote(name)}{hint}")
            values[name] = _typed(name, value)
        return vllm.SamplingParams(**values | {"output_kind": RequestOutputKind.DELTA})
    except RequestError:
        raise
    except Exception as error:  # Its checks raise several kinds.
        raise RequestError(f"vLLM refused the sampling parameters: {describe(error)}") from None


def _typed(name: str, value: Any) -> Any:
    """Triton's clients send numbers as strings, and structured_outputs as JSON within JSON."""
    if name == "structured_outputs":
        return StructuredOutputsParams(**json.loads(value) if isinstance(value, str) else value)
    if name == "logit_bias" and value:
        return {int(token): float(bias) for token, bias in value.items()}
    kind, *_ = typing.get_args(_SAMPLING[name]) or [_SAMPLING[name]]
    if kind is bool and isinstance(value, str):
        return SWITCHES[value.lower()]
    return kind(value) if kind in (int, float) and value is not None else value


def _choice(output: Any) -> Choice:
    choice = Choice(output.text, len(output.token_ids), output.finish_reason)
    choice.cumulative_logprob = output.cumulative_logprob
    if output.logprobs is not None:
        choice.logprobs = [
            {token: dataclasses.asdict(each) for token, each in position.items()}
            for position in output.logprobs
        ]
    return choice

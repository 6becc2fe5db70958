"""Transformers' continuous batching as an engine. It needs no GPU and no compiler."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
import transformers
from tokenizers.decoders import DecodeStream

from serve_app.backends.generation.engine import Choice, Generation, Step, ToolParser
from serve_app.config.strict import suggest
from serve_app.core.errors import Code, RequestError, quote
from serve_app.core.stop_strings import StopStrings

_CACHED_TOKENS = 32_768
"""The size of the key-value cache, which all requests share. Those that do not fit wait."""
_PAGE_TOKENS = 32
_MOST_REQUESTS, _MOST_TOKENS = 32, 512
"""In one step. A longer prompt is read over several, so that other streams go on meanwhile."""
_NEEDS_VLLM = "needs the engine vLLM, and this model runs on Transformers"
_NEUTRAL = {
    "n": 1,
    "min_p": 0,
    "min_tokens": 0,
    "logit_bias": {},
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
"""What this engine lacks, with the values that ask for nothing."""
_OPENAI_NAMES = {"structured_outputs": "response_format (structured_outputs)"}


class _Sampling(msgspec.Struct):
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = 16
    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    stop: str | list[str] | None = None
    ignore_eos: bool = False


class TransformersEngine:
    has_structured_output = False

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._model = model
        self._vocabulary: int = model.get_input_embeddings().num_embeddings
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", _CACHED_TOKENS)
        self._context = min(limit, _CACHED_TOKENS // 2)
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self._ends = [token for token in ends if token is not None]
        self._manager: Any = None

    async def start(self) -> None:
        # A request can change only those settings that are not neutral here.
        defaults = transformers.GenerationConfig(
            do_sample=True, temperature=0.5, top_k=1, top_p=0.5, eos_token_id=self._ends or -1
        )
        batching = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=_CACHED_TOKENS // _PAGE_TOKENS,
            max_batch_tokens=_MOST_TOKENS,
            max_requests_per_batch=_MOST_REQUESTS,
            per_request_processors=True,
            auto_switch_to_flash=False,  # It would download kernels.
        )
        self._manager = self._model.init_continuous_batching(defaults, batching)
        self._manager.start()
        async for _ in self.generate(Generation([0], {"max_tokens": 1})):
            pass  # A model that it cannot run fails here, and not at its first request.

    async def generate(self, generation: Generation) -> AsyncGenerator[Step]:
        if generation.images:
            raise RequestError(f"an image {_NEEDS_VLLM}")
        sampling = _read_sampling(generation.sampling)
        prompt = await self._tokens(generation.prompt)
        most = self._room(prompt, sampling.max_tokens)
        id, results = uuid.uuid4().hex, asyncio.Queue[Any]()
        self._manager.register_result_handler(id, results.put_nowait)
        self._manager.add_request(
            prompt,
            id,
            most,
            streaming=True,
            eos_token_id=-1 if sampling.ignore_eos else None,
            **self._for_processors(sampling),
        )
        stop = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop or []
        stops = StopStrings(list(filter(None, stop)))
        decoder = DecodeStream(prompt[-8:], skip_special_tokens=True)
        count, is_finished = 0, False
        try:
            while not (is_finished or stops.found):
                result = await results.get()
                is_finished = result.is_finished()
                if result.error:
                    raise RequestError(f"the engine failed: {result.error}", Code.INTERNAL)
                tokens = result.generated_tokens[count:]
                count += len(tokens)
                pieces = (decoder.step(self.tokenizer.backend_tokenizer, x) for x in tokens)
                text = stops.feed("".join(filter(None, pieces)), is_finished)
                has_ended = not sampling.ignore_eos and result.generated_tokens[-1] in self._ends
                reason = "stop" if stops.found or has_ended else "length"
                is_last = is_finished or stops.found
                choice = Choice(text, len(tokens), reason if is_last else None)
                yield Step([choice], len(prompt), is_last)
        finally:
            if not is_finished:
                self._manager.cancel_request(id)

    async def _tokens(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            return list(await asyncio.to_thread(self.tokenizer.encode, prompt))
        if prompt and not 0 <= min(prompt) <= max(prompt) < self._vocabulary:
            raise RequestError(f"a token of this model is from 0 to {self._vocabulary - 1}")
        return prompt

    def _room(self, prompt: list[int], max_tokens: int | None) -> int:
        room = self._context - len(prompt)
        if not prompt:
            raise RequestError("the prompt is empty")
        if room < (max_tokens or 1):
            asked = f"the prompt has {len(prompt)}"
            asked += f", and max_tokens is {max_tokens}" if max_tokens else ""
            raise RequestError(f"the maximum context length is {self._context} tokens, but {asked}")
        return max_tokens or room

    def _for_processors(self, sampling: _Sampling) -> dict[str, Any]:
        if sampling.temperature < 1e-4:
            return {"temperature": 1.0, "top_k": 1, "top_p": 1.0}
        top_k = min(sampling.top_k, self._vocabulary) if sampling.top_k > 0 else self._vocabulary
        return {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p}

    def tool_parser(self, tools: list[Any]) -> ToolParser:
        raise RequestError(f"the parameter tools {_NEEDS_VLLM}")

    def is_ready(self) -> bool:
        return bool(self._manager.is_running())

    async def stop(self) -> None:
        if self._manager is not None:
            await asyncio.to_thread(self._manager.stop, hard_stop=True)
        self._manager = self._model = None


def _read_sampling(given: dict[str, Any]) -> _Sampling:
    try:
        sampling = msgspec.convert(given, _Sampling, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"a sampling parameter is wrong: {error}") from None
    for name in sorted(given.keys() - _Sampling.__struct_fields__):
        is_moot = name == "seed" and sampling.temperature == 0
        if name not in (*_NEUTRAL, *_OPENAI_NAMES, "seed", "logprobs", "lora_name"):
            hint = suggest(name, _Sampling.__struct_fields__)
            raise RequestError(f"the engine has no sampling parameter {quote(name)}{hint}")
        if not (is_moot or given[name] in (None, _NEUTRAL.get(name))):
            raise RequestError(
                f"the parameter {_OPENAI_NAMES.get(name, quote(name))} {_NEEDS_VLLM}"
            )
    return sampling

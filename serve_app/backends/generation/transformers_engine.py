"""Transformers as an engine: by continuous batching if that changes no answer, or `generate`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
import torch

from serve_app.backends.generation import plain_decoder
from serve_app.backends.generation.batching_check import UnfitError, checked_batching, quietly
from serve_app.backends.generation.batching_decoder import CACHED_TOKENS
from serve_app.backends.generation.decoding import Decoder, Decoding, end_tokens
from serve_app.backends.generation.detokenizer import Detokenizer
from serve_app.backends.generation.engine import Choice, Generation, Step, ToolParser
from serve_app.backends.huggingface import lengths
from serve_app.backends.huggingface.copies import fresh_copy, settled
from serve_app.backends.huggingface.loading import vocabulary
from serve_app.backends.huggingface.weights import Missing, require_weights
from serve_app.config.strict import suggest
from serve_app.core.errors import RequestError, quote
from serve_app.core.log import logger
from serve_app.core.stop_strings import StopStrings

_NEEDS_VLLM = "needs the engine vLLM, and this model runs on Transformers"
_NEUTRAL: dict[str, Any] = {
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

    def __init__(self, name: str, model: Any, tokenizer: Any, missing: Missing) -> None:
        self.tokenizer = tokenizer
        self._name = name
        self._ends = end_tokens(model)
        self._model = settled(model, lambda trial: self._first_logits(trial, 4))
        require_weights(missing, "generation", lambda: self._first_logits(self._fresh(), 4))
        self._width: int = self._first_logits(self._fresh(), 4).shape[1]
        embedded = vocabulary(model)
        self._vocabulary = self._width if embedded == lengths.NO_LIMIT else embedded

        def run(length: int) -> int:
            self._first_logits(self._fresh(), length)
            return length

        limits = (lengths.positions(model.config), lengths.table_limit(run), CACHED_TOKENS // 2)
        self.context_length = min(limits)
        self._decoder: Decoder = plain_decoder.PlainDecoder(self._model, tokenizer)

    def _fresh(self) -> Any:
        return fresh_copy(self._model)

    def _first_logits(self, model: Any, length: int) -> torch.Tensor:
        decoding = Decoding(self.tokenizer.encode("a", add_special_tokens=False)[-1:] * length, 1)
        result = plain_decoder.generate(model, self.tokenizer, decoding, output_logits=True)
        return torch.cat(result.logits)

    async def start(self) -> None:
        try:
            with quietly():
                self._decoder = await checked_batching(
                    self._model, self.tokenizer, self.context_length
                )
        except UnfitError as error:
            logger.warning("%s runs each request by itself, on generate(): %s", self._name, error)

    async def generate(self, generation: Generation) -> AsyncGenerator[Step]:
        if generation.images:
            raise RequestError(f"an image {_NEEDS_VLLM}")
        sampling = _read_sampling(generation.sampling)
        prompt = await self._tokens(generation.prompt)
        most = self._room(prompt, sampling.max_tokens)
        decoding = Decoding(prompt, most, self._for_processors(sampling), sampling.ignore_eos)
        for name in ("repetition_penalty", "min_p"):
            if generation.sampling.get(name) is not None:
                decoding.overrides[name] = float(_NEUTRAL[name])
        stop = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop or []
        stops = StopStrings(list(filter(None, stop)))
        detokenizer = Detokenizer(self.tokenizer, prompt)
        count, has_ended = 0, False
        async with contextlib.aclosing(self._decoder.tokens(decoding)) as steps:
            async for tokens, is_finished in steps:
                count += len(tokens)
                has_ended |= not (sampling.ignore_eos or set(tokens).isdisjoint(self._ends))
                text = stops.feed(detokenizer.feed(tokens, is_finished), is_finished)
                reason = "stop" if stops.found or has_ended or count < most else "length"
                is_last = is_finished or stops.found
                choice = Choice(text, len(tokens), reason if is_last else None)
                yield Step([choice], len(prompt), is_last)
                if is_last:
                    return

    async def _tokens(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            prompt = list(await asyncio.to_thread(self.tokenizer.encode, prompt))
        if prompt and not 0 <= min(prompt) <= max(prompt) < self._vocabulary:
            raise RequestError(f"a token of this model is from 0 to {self._vocabulary - 1}")
        return prompt

    def _room(self, prompt: list[int], max_tokens: int | None) -> int:
        room = self.context_length - len(prompt)
        if not prompt:
            raise RequestError("the prompt is empty")
        if room < (max_tokens or 1):
            asked = f"the prompt has {len(prompt)}"
            asked += f", and max_tokens is {max_tokens}" if max_tokens else ""
            raise RequestError(
                f"the maximum context length is {self.context_length} tokens, but {asked}"
            )
        return max_tokens or room

    def _for_processors(self, sampling: _Sampling) -> dict[str, Any] | None:
        if sampling.temperature < 1e-4:
            return None
        top_k = min(sampling.top_k, self._width) if sampling.top_k > 0 else self._width
        return {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p}

    def tool_parser(self, tools: list[Any]) -> ToolParser:
        raise RequestError(f"the parameter tools {_NEEDS_VLLM}")

    def is_ready(self) -> bool:
        return self._decoder.is_ready()

    async def stop(self) -> None:
        await self._decoder.stop()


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

"""Choosing continuous batching only for a model for which it gives what `generate` gives."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from serve_app.backends.generation.batching_decoder import STEP_TOKENS, BatchingDecoder
from serve_app.backends.generation.decoding import Decoding
from serve_app.backends.generation.plain_decoder import generate
from serve_app.backends.huggingface import lengths
from serve_app.backends.huggingface.copies import fresh_copy
from serve_app.backends.huggingface.loading import tolerance
from serve_app.core.errors import describe

_NEW_TOKENS = 4
_MOST_CHECKED = 1100
"""A longer prompt would make the load slow."""
_PAST = 24
"""How far a prompt goes past a length at which something changes."""
_SAMPLE = "Manta rays glide over the reef at dawn, and 12 of them feed on plankton near it."
_HANDLED = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "max_length", "max_new_tokens"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
}
"""The settings of a generation config that batching follows, or that a request replaces."""


class UnfitError(Exception):
    """Why a model cannot be served by continuous batching."""


async def checked_batching(model: Any, tokenizer: Any, context: int) -> BatchingDecoder:
    """Raises UnfitError."""
    _require_usual_settings(model)
    prompts = _prompts(tokenizer, _length_to_check(model.config, context))
    began = time.monotonic()
    logits = await asyncio.to_thread(_logits, model, tokenizer, prompts[-1], [0] * _NEW_TOKENS)
    patience_s = _patience_s(time.monotonic() - began)
    try:
        decoder = BatchingDecoder(model)
    except Exception as error:
        raise UnfitError(f"continuous batching fails with {describe(error)}") from None
    try:
        results = await _sampled(decoder, prompts, logits.shape[1], patience_s)
        for prompt, result in zip(prompts, results, strict=True):
            await asyncio.to_thread(_compare, model, tokenizer, prompt, result)
    except BaseException:
        await decoder.stop()
        raise
    return decoder


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The library logs a traceback for a model that it cannot batch, as if the load had failed."""
    library, nothing = logging.getLogger("ContinuousBatchingLogger"), logging.Filter("nothing")
    library.addFilter(nothing)
    try:
        yield
    finally:
        library.removeFilter(nothing)


def _patience_s(shortest_s: float) -> float:
    """How long batching may take for all the prompts, from what `generate` took for one."""
    return 30 + 200 * shortest_s


def _require_usual_settings(model: Any) -> None:
    config = model.generation_config
    neutral = config._get_default_generation_params()
    for name in sorted(vars(transformers.GenerationConfig()).keys() - _HANDLED):
        is_setting = not name.startswith(("_", "transformers_"))
        if is_setting and getattr(config, name, None) not in (None, neutral.get(name)):
            raise UnfitError(f"continuous batching would ignore {name} in its generation config")
    if "quantized" in (config.cache_implementation or ""):
        raise UnfitError("its generation config asks for a quantized cache")


def _length_to_check(config: Any, context: int) -> int:
    if (switch := lengths.rope_switch(config)) < context:
        raise UnfitError(f"a sequence of over {switch} tokens would change the others' positions")
    longest = max([STEP_TOKENS, *(each for each in lengths.windows(config) if each < context)])
    if longest + _PAST > _MOST_CHECKED:
        raise UnfitError(f"its attention changes at {longest} tokens, too far to check at load")
    return max(1, min(longest + _PAST, context - _NEW_TOKENS))


def _prompts(tokenizer: Any, longest: int) -> list[list[int]]:
    """The first two begin alike, so that the cache of a prefix is tried too."""
    tokens, choose = tokenizer.encode(_SAMPLE, add_special_tokens=False), random.Random(0).choices
    long = choose(tokens, k=longest)
    return [long[:70], long, choose(tokens, k=min(longest, 30)), tokens[: min(longest, 3)]]


async def _sampled(
    decoder: BatchingDecoder, prompts: list[list[int]], width: int, patience_s: float
) -> list[Any]:
    """The last result for each prompt, with tokens from the whole distribution."""

    async def last_result(prompt: list[int]) -> Any:
        sampling = {"temperature": 1.0, "top_k": width, "top_p": 1.0}
        decoding = Decoding(prompt, _NEW_TOKENS, sampling, ignore_eos=True)
        return [result async for result in decoder.results(decoding)][-1]

    try:
        async with asyncio.timeout(patience_s):
            together = await asyncio.gather(*map(last_result, prompts[1:]))
            return [await last_result(prompts[0]), *together]
    except TimeoutError:
        raise UnfitError(f"continuous batching gave no answer in {patience_s:.0f} s") from None
    except Exception as error:
        raise UnfitError(f"continuous batching cannot run it ({error})") from None


def _compare(model: Any, tokenizer: Any, prompt: list[int], result: Any) -> None:
    """By the probabilities of the tokens that batching chose, since a near tie may go any way."""
    tokens = result.generated_tokens
    logits = _logits(model, tokenizer, prompt, tokens)
    expected = logits.log_softmax(dim=1)[range(len(tokens)), tokens]
    scale = max(1, float(logits[logits > -1e4].abs().max()))  # Lower ones are masked.
    if not (torch.tensor(result.logprobs) - expected).abs().max() <= tolerance(model) * scale:
        raise UnfitError("continuous batching changes its answers")


def _logits(model: Any, tokenizer: Any, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """Those of each step of `generate`, when it is made to choose these tokens."""
    result = generate(
        fresh_copy(model),
        tokenizer,
        Decoding(prompt, len(tokens), ignore_eos=True),
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - len(prompt)]],
        output_logits=True,
    )
    return torch.cat(result.logits).float().cpu()

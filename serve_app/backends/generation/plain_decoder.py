"""Transformers' own `generate`, on a thread for each request."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from serve_app.backends.generation.decoding import Decoding
from serve_app.backends.huggingface.copies import fresh_copy

_MOST_REQUESTS = 8
"""At once. Each has a key-value cache of its own, and the rest wait."""


class PlainDecoder:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._threads = ThreadPoolExecutor(_MOST_REQUESTS, "generate")
        self._is_stopped = False

    async def tokens(self, decoding: Decoding) -> AsyncGenerator[tuple[list[int], bool]]:
        loop, steps = asyncio.get_running_loop(), asyncio.Queue[list[int] | None]()
        is_abandoned, count = threading.Event(), 0
        is_beam_search = (self._model.generation_config.num_beams or 1) > 1

        def after_step(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            should_end = is_abandoned.is_set() or self._is_stopped
            return torch.full((len(ids),), should_end, device=ids.device)

        def run() -> list[int]:
            streamer = _Streamer(lambda new: loop.call_soon_threadsafe(steps.put_nowait, new))
            options = {} if is_beam_search else {"streamer": streamer}  # A beam may yet lose.
            model = fresh_copy(self._model)
            result = generate(
                model, self._tokenizer, decoding, stopping_criteria=[after_step], **options
            )
            return list(result.sequences[0, len(decoding.prompt) :].tolist())

        work = loop.run_in_executor(self._threads, run)
        work.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while (new := await steps.get()) is not None:
                count += len(new)
                yield new, False
            yield work.result()[count:], True
        finally:
            is_abandoned.set()
            work.cancel()

    def is_ready(self) -> bool:
        return not self._is_stopped

    async def stop(self) -> None:
        self._is_stopped = True
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)


class _Streamer:
    def __init__(self, send: Callable[[list[int]], object]) -> None:
        self._send = send
        self._is_past_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._is_past_prompt:
            self._send(tokens.flatten().tolist())
        self._is_past_prompt = True

    def end(self) -> None:
        pass


def generate(model: Any, tokenizer: Any, decoding: Decoding, **more: Any) -> Any:
    """The model's generation config holds, but for what the request says."""
    options: dict[str, Any] = {"do_sample": decoding.sampling is not None} | (
        decoding.sampling or {}
    )
    options |= {"max_new_tokens": decoding.max_tokens, "num_return_sequences": 1}
    options |= {"return_dict_in_generate": True, "disable_compile": True}
    if decoding.ignore_eos:
        options["eos_token_id"] = None
    if model.generation_config.stop_strings or model.generation_config.token_healing:
        options["tokenizer"] = tokenizer
    ids = torch.tensor([decoding.prompt], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return model.generate(**inputs, **options | decoding.overrides | more)

"""Transformers' continuous batching. It needs no GPU and no compiler."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import transformers

from serve_app.backends.generation.decoding import Decoding, end_tokens
from serve_app.backends.huggingface.copies import fresh_copy
from serve_app.core.errors import Code, RequestError

CACHED_TOKENS = 32_768
"""The size of the key-value cache, which all requests share. Those that do not fit wait."""
STEP_TOKENS = 512
"""A longer prompt is read over several steps, so that other streams go on meanwhile."""
_PAGE_TOKENS = 32
_MOST_REQUESTS = 32
_STOP_TIMEOUT_S = 10
_GREEDY = {"temperature": 1.0, "top_k": 1, "top_p": 1.0}


class BatchingDecoder:
    def __init__(self, model: Any) -> None:
        # A request can change only those settings that are not neutral here.
        defaults = transformers.GenerationConfig(
            do_sample=True,
            temperature=0.5,
            top_k=1,
            top_p=0.5,
            eos_token_id=end_tokens(model) or -1,
        )
        batching = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=CACHED_TOKENS // _PAGE_TOKENS,
            max_batch_tokens=STEP_TOKENS,
            max_requests_per_batch=_MOST_REQUESTS,
            per_request_processors=True,
            return_logprobs=True,
            auto_switch_to_flash=False,  # It would download kernels.
        )
        self._manager = fresh_copy(model).init_continuous_batching(defaults, batching)
        self._manager.start()

    async def tokens(self, decoding: Decoding) -> AsyncGenerator[tuple[list[int], bool]]:
        count = 0
        async with contextlib.aclosing(self.results(decoding)) as results:
            async for result in results:
                new = result.generated_tokens[count:]
                count += len(new)
                yield new, result.is_finished()

    async def results(self, decoding: Decoding) -> AsyncGenerator[Any]:
        """The library's `GenerationOutput` after each step."""
        id, results = uuid.uuid4().hex, asyncio.Queue[Any]()
        self._manager.register_result_handler(id, results.put_nowait)
        is_taken = self._manager.add_request(
            decoding.prompt,
            id,
            decoding.max_tokens,
            streaming=True,
            eos_token_id=-1 if decoding.ignore_eos else None,
            **decoding.sampling or _GREEDY,
        )
        if not is_taken:
            raise self._failure("it has stopped")
        is_finished = False
        try:
            while not is_finished:
                try:
                    async with asyncio.timeout(1):
                        result = await results.get()
                except TimeoutError:
                    if self.is_ready():
                        continue
                    raise self._failure("it has stopped") from None
                is_finished = result.is_finished()
                if result.error:
                    raise self._failure(result.error)
                yield result
        finally:
            if not is_finished:
                self._manager.cancel_request(id)

    def _failure(self, cause: str) -> RequestError:
        fatal = self._manager.background_thread_status.fatal_error
        return RequestError(f"the engine failed: {fatal or cause}", Code.INTERNAL)

    def is_ready(self) -> bool:
        return bool(self._manager.is_running())

    async def stop(self) -> None:
        await asyncio.to_thread(self._manager.stop, timeout=_STOP_TIMEOUT_S, hard_stop=True)

"""Hands each request to an engine at once, and sends back what it generates."""

import asyncio
import contextlib

from serve_app.backends.base import Backend, Context
from serve_app.backends.generation import tensors
from serve_app.backends.generation.chat import prepare_chat
from serve_app.backends.generation.engine import Choice, Engine, refuse_long_prompt
from serve_app.backends.model_loop import ModelLoop
from serve_app.core.errors import Code, RequestError, describe
from serve_app.core.log import logger
from serve_app.core.messages import Request, Response, cancellation, failure
from serve_app.scheduling.job import Job, OpenStream, Send

_CANCELLATION_PERIOD_S = 0.1


class GenerationBackend(Backend):
    def __init__(self, context: Context, engine: Engine) -> None:
        super().__init__(context)
        self._engine = engine
        self._loop = ModelLoop()
        self._active = 0

    def complete_config(self) -> None:
        tensors.declare(self.context.config)

    def start(self) -> None:
        tensors.declare(self.context.config)  # It cannot run without, so also if that is off.
        self._loop.result(self._engine.start())

    def execute(self, batch: list[Job], open_stream: OpenStream) -> list[Response | None]:
        for job in batch:
            self._loop.start(self._answer(job.request, open_stream(job)))
        return [None] * len(batch)

    async def _answer(self, request: Request, send: Send) -> None:
        """The engine has the queue, so its limit and the watch for a cancellation are here."""
        limit = self.context.options.max_queued_requests
        if self._active >= limit:
            cause = f"the queue of {self.context.config.name!r} is full"
            send(failure(f"{cause} (max_queued_requests, {limit})", Code.UNAVAILABLE))
            return
        self._active += 1
        work = asyncio.create_task(self._generate(request, send))
        try:
            while not (work.done() or request.cancelled):
                await asyncio.wait([work], timeout=_CANCELLATION_PERIOD_S)
            work.cancel()
            await work
        except asyncio.CancelledError:
            send(cancellation())
        except RequestError as error:
            send(failure(str(error), error.code))
        except Exception as error:
            logger.exception("the generation failed")
            send(failure(describe(error), Code.INTERNAL))
        finally:
            self._active -= 1

    async def _generate(self, request: Request, send: Send) -> None:
        # On a thread, since images and a long chat take time that the other streams would lose.
        asked = await asyncio.to_thread(tensors.GenerationRequest, request)
        find_calls = None
        if asked.chat is not None:
            arguments = (self._engine, asked.chat, asked.generation)
            find_calls = await asyncio.to_thread(prepare_chat, *arguments)
        elif isinstance(asked.generation.prompt, str):
            await asyncio.to_thread(refuse_long_prompt, self._engine, asked.generation.prompt)
        steps = []
        async with contextlib.aclosing(self._engine.generate(asked.generation)) as generated:
            async for step in generated:
                if asked.streams and find_calls is None:
                    outputs = asked.outputs(step.choices, step.prompt_tokens, None)
                    send(Response(outputs, final=step.is_last))
                else:
                    steps.append(step.choices)
        if steps:
            choices, calls = [_joined(parts) for parts in zip(*steps, strict=True)], None
            if find_calls is not None:
                calls = []
                for choice in choices:
                    choice.text, found = find_calls(choice.text)
                    calls.append(found)
            send(Response(asked.outputs(choices, step.prompt_tokens, calls)))

    @property
    def has_readiness(self) -> bool:
        return True

    def is_ready(self) -> bool:
        return self._engine.is_ready()

    def close(self) -> None:
        try:
            self._loop.result(self._engine.stop())
        finally:
            self._loop.stop()


def _joined(parts: tuple[Choice, ...]) -> Choice:
    whole = Choice("".join(part.text for part in parts), sum(part.tokens for part in parts))
    for part in parts:
        whole.finish_reason = part.finish_reason or whole.finish_reason
        if part.cumulative_logprob is not None:
            whole.cumulative_logprob = part.cumulative_logprob
        if part.logprobs is not None:
            whole.logprobs = whole.logprobs or []
            whole.logprobs += part.logprobs
    return whole

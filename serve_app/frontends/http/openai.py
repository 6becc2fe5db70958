"""OpenAI's routes. `protocol/openai/` has their JSON."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from serve_app.core import offload
from serve_app.core.log import for_client
from serve_app.core.messages import Request, Response
from serve_app.frontends.access import AccessControl
from serve_app.frontends.http.exchange import EVENTS, Exchange, in_background, status_of
from serve_app.frontends.reloads import find_again
from serve_app.protocol.openai import models
from serve_app.protocol.openai.bodies import read_body
from serve_app.protocol.openai.completions import CompletionWriter
from serve_app.protocol.openai.encoders import Embeddings, Rerank
from serve_app.protocol.openai.errors import error_body
from serve_app.protocol.openai.generators import answers_for
from serve_app.protocol.openai.prompts import Chat, Completion
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel


class OpenAiRoutes:
    def __init__(self, plane: DataPlane, access: AccessControl) -> None:
        self._plane = plane
        self._access = access
        self.embeddings = partial(self._handle, self._encode, Embeddings)
        self.rerank = partial(self._handle, self._encode, Rerank)
        self.completions = partial(self._handle, self._generate, Completion)
        self.chat = partial(self._handle, self._generate, Chat)

    def list_models(self, exchange: Exchange, name: str, version: str) -> None:
        offered = {model.name: model for model in self._plane.models if models.task_of(model)}
        exchange.respond_json({"object": "list", "data": [*map(models.describe, offered.values())]})

    def one_model(self, exchange: Exchange, name: str, version: str) -> None:
        exchange.respond_json(models.describe(models.find(self._plane, name, None)))

    def _handle(
        self,
        answer: Callable[[Exchange, Any, ServedModel], Coroutine[None, None, None]],
        kind: type[Embeddings | Rerank | Chat | Completion],
        exchange: Exchange,
        name: str,
        version: str,
    ) -> None:
        async def read_and_answer() -> None:
            body = await offload.run(read_body, kind, exchange.body)
            await answer(exchange, body, models.find(self._plane, body.model, kind.task))

        in_background(exchange, read_and_answer())

    async def _build(self, exchange: Exchange, model: ServedModel, codec: Any, *given: Any) -> Any:
        is_large = len(exchange.body) > offload.LARGE_BYTES
        exchange.body = b""
        with model.noting_refusals():
            return await (offload.in_thread if is_large else offload.run)(codec, *given)

    def _submit(
        self, exchange: Exchange, model: ServedModel, request: Request, respond: Any
    ) -> None:
        self._access.apply_headers(request, model, exchange)
        find_again(self._plane, model.name, "", request).submit(request, respond)

    async def _encode(
        self, exchange: Exchange, body: Embeddings | Rerank, model: ServedModel
    ) -> None:
        request = await self._build(exchange, model, body.request, model)
        arrived: asyncio.Queue[Response] = asyncio.Queue()
        self._submit(exchange, model, request, arrived.put_nowait)
        try:
            response = await arrived.get()
        except asyncio.CancelledError:
            request.cancel()
            raise
        if response.error is not None:
            raise response.error
        exchange.respond(200, [await offload.run(body.answer, model, response)])

    async def _generate(
        self, exchange: Exchange, body: Chat | Completion, model: ServedModel
    ) -> None:
        """The first response sets the status of a stream. A later error is its last event."""
        answers = await self._build(exchange, model, answers_for, body, model)
        writer, connection = CompletionWriter(body, answers), exchange.connection
        arrived: asyncio.Queue[tuple[int, Response]] = asyncio.Queue()
        unfinished: set[int] = set()
        has_begun = False
        try:
            for index, answer in enumerate(answers):
                self._submit(exchange, model, answer.request, partial(_put, arrived, index))
                unfinished.add(index)
            while not all(answer.is_done for answer in answers):
                index, response = await arrived.get()
                answer = answers[index]
                if response.final:
                    unfinished.remove(index)
                if answer.is_done:
                    continue
                if response.error is not None:
                    raise response.error
                writer.add(index, answer.take(response))
                if body.stream and (chunk := writer.chunk(index)):
                    connection.start_stream(exchange, 200, EVENTS)
                    has_begun = True
                    await connection.stream(exchange, b"data: %b\n\n" % chunk)
                if not response.final:
                    (answer.request.cancel if answer.is_done else answer.request.acknowledge)()
            events = writer.last_chunks()
        except Exception as raised:
            if not has_begun:
                raise
            error = for_client(raised)
            events = [error_body(status_of(error), str(error))]
        finally:
            for index in unfinished:
                answers[index].request.cancel()
        if not body.stream:
            exchange.respond(200, [writer.whole()])
            return
        await connection.stream(exchange, b"".join(b"data: %b\n\n" % event for event in events))
        connection.end_stream(exchange)


def _put(queue: asyncio.Queue[tuple[int, Response]], index: int, response: Response) -> None:
    queue.put_nowait((index, response))

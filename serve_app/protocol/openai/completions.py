"""The answer to a completion or a chat: whole, or as the chunks of a stream."""

import time
import uuid
from typing import Any

from serve_app.protocol import json_text
from serve_app.protocol.openai.generators import Answer
from serve_app.protocol.openai.prompts import Chat, Completion


class CompletionWriter:
    def __init__(self, body: Chat | Completion, answers: list[Answer], version: str) -> None:
        self._body, self._answers = body, answers
        self._is_chat = isinstance(body, Chat)
        kind = "chat.completion" if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": f"{kind}.chunk" if self._is_chat and body.stream else kind,
            "created": int(time.time()),
            "model": body.model,
            "model_version": version,
        }
        self._unsent = [""] * len(answers)
        """By answer, the text that is yet to be written."""
        if isinstance(body, Completion) and body.echo:
            self._unsent = [str(prompt) for prompt in body.prompts() for _ in range(body.n)]
        self._begun: set[int] = set()
        self._sends_usage = bool(body.stream_options and body.stream_options.include_usage)

    def add(self, index: int, text: str) -> None:
        self._unsent[index] += text

    def whole(self) -> bytes:
        choices = [self._choice(index, "message") for index in range(len(self._answers))]
        return json_text.encode(self._head | {"choices": choices, "usage": self._usage()})

    def chunk(self, index: int) -> bytes | None:
        """What is new of an answer, if anything is."""
        if not (self._unsent[index] or self._answers[index].is_done):
            return None
        usage = {"usage": None} if self._sends_usage else {}
        return json_text.encode(self._head | {"choices": [self._choice(index, "delta")]} | usage)

    def last_chunks(self) -> list[bytes]:
        usage = json_text.encode(self._head | {"choices": [], "usage": self._usage()})
        return [usage, b"[DONE]"] if self._sends_usage else [b"[DONE]"]

    def _choice(self, index: int, key: str) -> dict[str, Any]:
        answer = self._answers[index]
        text, self._unsent[index] = self._unsent[index], ""
        reason = answer.finish_reason if answer.is_done else None
        choice = {"index": index, "logprobs": None, "finish_reason": reason}
        if not self._is_chat:
            return choice | {"text": text}
        message: dict[str, Any] = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        message["content"] = None if answer.tool_calls and not text else text
        if answer.tool_calls:
            message["tool_calls"] = [
                {
                    **({"index": number} if key == "delta" else {}),
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for number, (name, arguments) in enumerate(answer.tool_calls)
            ]
        return choice | {key: message}

    def _usage(self) -> dict[str, int] | None:
        """None if the model does not count its tokens. A prompt counts once for all its choices."""
        if all(answer.tokens is None for answer in self._answers):
            return None
        prompt = sum(answer.prompt_tokens or 0 for answer in self._answers[:: self._body.n])
        generated = sum(answer.tokens or 0 for answer in self._answers)
        total = prompt + generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}

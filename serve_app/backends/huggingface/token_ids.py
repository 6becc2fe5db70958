"""Telling a model's own token ids from OpenAI's, which LangChain sends to any server."""

from typing import Any

from serve_app.core.errors import RequestError

_OPENAI_ASCII, _OPENAI_TOKENS = 94, 100_277
"""In `cl100k_base` the first ids are characters that a text may well start or end with: 0 is !."""


def require_own_ids(tokenizer: Any, rows: list[list[int]]) -> None:
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    first, last = whole[:start], whole[start + len(bare) :]
    if not all(_is_own(tokenizer, row, first, last) for row in rows):
        raise RequestError(
            "the input has token ids that are not plainly this model's own, so send text. With "
            "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. If they are the "
            "model's own, set `allow_token_ids: true` in its serve.yaml"
        )


def _is_own(tokenizer: Any, row: list[int], first: list[int], last: list[int]) -> bool:
    """Whether it has the special tokens that the tokenizer adds, and not by chance."""
    end = len(row) - len(last)
    if row[: len(first)] != first or row[end:] != last or max(row, default=0) >= len(tokenizer):
        return False
    if max(first + last, default=0) >= _OPENAI_TOKENS:
        return True
    if not (first and last):
        return False
    if max(first + last) >= _OPENAI_ASCII:
        return True
    return bool(tokenizer.encode(tokenizer.decode(row[len(first) : end])) == row)

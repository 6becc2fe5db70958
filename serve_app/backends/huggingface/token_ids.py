"""Telling a model's own token ids from OpenAI's, which LangChain sends to any server."""

from typing import Any

from serve_app.core.errors import RequestError

_OPENAI_ASCII, _OPENAI_TOKENS = 94, 100_277
"""The first ids of `cl100k_base` are characters: "! C#" starts and ends as RoBERTa's input does."""


def require_own_ids(tokenizer: Any, rows: list[list[int]]) -> None:
    """Each row must have the special tokens that the tokenizer adds, and not by chance."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    first, last = whole[:start], whole[start + len(bare) :]
    least = _OPENAI_ASCII if first and last else _OPENAI_TOKENS
    is_telling = any(token >= least for token in first + last)
    is_framed = all(x[:start] == first and x[len(x) - len(last) :] == last for x in rows)
    if not (is_telling and is_framed):
        raise RequestError(
            "the input has token ids that are not plainly this model's own, so send text. With "
            "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. If they are the "
            "model's own, set `allow_token_ids: true` in its serve.yaml"
        )

"""Embedding, reranking and classification, each on the library that such models are made for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers
import torch
import transformers

from serve_app.backends.base import Backend, Context
from serve_app.backends.huggingface.encoder import (
    EncoderBackend,
    Features,
    Tensors,
    TextEncoderBackend,
    texts_of,
)
from serve_app.backends.huggingface.loading import load_options, precision, torch_device
from serve_app.backends.images.files import open_images
from serve_app.core.errors import RequestError
from serve_app.core.messages import Request
from serve_app.core.tensors import Array, read, strings

_TEXT, _COUNT = ("BYTES", 1), ("INT32", 1)
_MOST_ASPECT_RATIO = 200
_NO_TOKEN = -1
"""Fills the rows of `input_ids` that are shorter than the longest."""


def _sentence_model(kind: Any, context: Context, folder: Path) -> Any:
    return kind(
        str(folder),
        device=torch_device(context),
        trust_remote_code=context.options.trust_remote_code,
        model_kwargs={"dtype": precision(context)},
    ).eval()


def _default_prompt(model: Any) -> str | None:
    return model.prompts.get(model.default_prompt_name) or None


class Embedding(TextEncoderBackend):
    optional = ("text", "input_ids")

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context)
        self._model = _sentence_model(sentence_transformers.SentenceTransformer, context, folder)
        with torch.inference_mode():
            width = self.encode(["a"])[0].shape[1]
        self.inputs = {"text": _TEXT, "input_ids": ("INT64", -1)}
        self.outputs = {"embedding": ("FP32", width), "num_tokens": _COUNT}

    def rows_of(self, request: Request) -> list[Any]:
        if len(request.inputs) != 1:
            raise RequestError("give either the input 'text' or 'input_ids'")
        if "text" in request.inputs:
            return texts_of(request, "text")
        rows, tokenizer = read(request.inputs["input_ids"]), self._model.tokenizer
        counts = (rows != _NO_TOKEN).sum(axis=1)
        if not 0 < counts.min() <= counts.max() <= self._model.max_seq_length:
            raise RequestError(f"an input has from 1 to {self._model.max_seq_length} tokens")
        if rows.min() < _NO_TOKEN or rows.max() >= len(tokenizer):
            raise RequestError(f"a token of this model is from 0 to {len(tokenizer) - 1}")
        return [row[row != _NO_TOKEN].tolist() for row in rows]

    def tokenize(self, rows: list[Any]) -> Features:
        if isinstance(rows[0], str):
            return dict(self._model.preprocess(rows, prompt=_default_prompt(self._model)))
        return dict(self._model.tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    def forward(self, features: Features) -> torch.Tensor:
        embeddings: torch.Tensor = self._model(features)["sentence_embedding"]
        return embeddings[:, : self._model.truncate_dim]

    def run(self, rows: list[Any]) -> dict[str, Array]:
        return dict(zip(self.outputs, self.encode(rows), strict=True))


class Reranking(TextEncoderBackend):
    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context)
        self._model = _sentence_model(sentence_transformers.CrossEncoder, context, folder)
        self.inputs = {"query": _TEXT, "document": _TEXT}
        self.outputs = {"score": ("FP32", self._model.num_labels), "num_tokens": _COUNT}

    def rows_of(self, request: Request) -> list[Any]:
        return list(zip(texts_of(request, "query"), texts_of(request, "document"), strict=True))

    def tokenize(self, rows: list[Any]) -> Features:
        return dict(self._model.preprocess(rows, prompt=_default_prompt(self._model)))

    def forward(self, features: Features) -> torch.Tensor:
        scores: torch.Tensor = self._model.activation_fn(self._model(features)["scores"].float())
        return scores.reshape(len(scores), -1)

    def run(self, rows: list[Any]) -> dict[str, Array]:
        return dict(zip(self.outputs, self.encode(rows), strict=True))


class _Classes:
    """From logits to the outputs of a classifier, as Transformers' pipelines compute them."""

    def __init__(self, config: Any) -> None:
        self._labels = [str(config.id2label[i]).encode() for i in range(config.num_labels)]
        self._kind = config.problem_type
        self.outputs: Tensors = {"label": _TEXT, "score": ("FP32", 1)}
        self.outputs |= {"probabilities": ("FP32", len(self._labels))}

    def of(self, logits: Array) -> dict[str, Array]:
        scores = torch.from_numpy(logits)
        if self._kind != "regression":
            is_each_apart = self._kind == "multi_label_classification" or len(self._labels) == 1
            scores = scores.sigmoid() if is_each_apart else scores.softmax(dim=1)
        best, classes = scores.max(dim=1, keepdim=True)
        labels = strings([self._labels[i] for i in classes.flatten().tolist()], best.shape)
        return {"label": labels, "score": best.numpy(), "probabilities": scores.numpy()}


class TextClassification(TextEncoderBackend):
    optional = ("text_pair",)

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context)
        kind, trust = transformers.AutoModelForSequenceClassification, context.options
        self._model = kind.from_pretrained(folder, **load_options(context)).to(self.device)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust.trust_remote_code
        )
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        config = self._model.config
        if config.pad_token_id is None:
            config.pad_token_id = self._tokenizer.pad_token_id
        positions = getattr(config, "max_position_embeddings", 2**20)
        self._longest = min(self._tokenizer.model_max_length, positions)
        self._classes = _Classes(config)
        self.inputs, self.outputs = {"text": _TEXT, "text_pair": _TEXT}, self._classes.outputs

    def rows_of(self, request: Request) -> list[Any]:
        texts = texts_of(request, "text")
        if "text_pair" in request.inputs:
            return list(zip(texts, texts_of(request, "text_pair"), strict=True))
        return texts

    def tokenize(self, rows: list[Any]) -> Features:
        options = {"padding": True, "truncation": True, "max_length": self._longest}
        return dict(self._tokenizer(rows, return_tensors="pt", **options))

    def forward(self, features: Features) -> torch.Tensor:
        logits: torch.Tensor = self._model(**features).logits
        return logits

    def run(self, rows: list[Any]) -> dict[str, Array]:
        return self._classes.of(self.encode(rows)[0])


class ImageClassification(EncoderBackend):
    max_rows, batch_rows = 256, 16

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context)
        kind = transformers.AutoModelForImageClassification
        self._model = kind.from_pretrained(folder, **load_options(context)).to(self.device)
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=context.options.trust_remote_code
        )
        self._classes = _Classes(self._model.config)
        self.inputs, self.outputs = {"image": _TEXT}, self._classes.outputs

    def rows_of(self, request: Request) -> list[Any]:
        images = open_images("image", read(request.inputs["image"]).reshape(-1).tolist())
        for image in images:  # Its shorter side is scaled up before the rest is cropped away.
            if max(image.size) > _MOST_ASPECT_RATIO * min(image.size):
                raise RequestError(f"an image is over {_MOST_ASPECT_RATIO} times as long as wide")
        return [self._processor(image, return_tensors="pt").pixel_values[0] for image in images]

    def run(self, rows: list[Any]) -> dict[str, Array]:
        logits = []
        for start in range(0, len(rows), self.batch_rows):
            pixels = torch.stack(rows[start : start + self.batch_rows])
            result = self._model(pixel_values=pixels.to(self.device, self._model.dtype))
            logits.append(result.logits.float().cpu().numpy())
        return self._classes.of(np.concatenate(logits))


BACKENDS: dict[str, Callable[[Context, Path], Backend]] = {
    "embedding": Embedding,
    "reranking": Reranking,
    "text_classification": TextClassification,
    "image_classification": ImageClassification,
}

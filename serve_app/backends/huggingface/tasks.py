"""Embedding, reranking and classification, each on the library that such models are made for."""

import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers
import torch
import transformers
from PIL import Image

from serve_app.backends.base import Backend, Context
from serve_app.backends.huggingface.encoder import EncoderBackend, Tensors, differ, texts_of
from serve_app.backends.huggingface.loading import load_options, precision, tolerance
from serve_app.backends.huggingface.only_text import only_text
from serve_app.backends.huggingface.text_encoder import Features, TextEncoderBackend
from serve_app.backends.huggingface.token_ids import require_own_ids
from serve_app.backends.huggingface.weights import noting_missing, require_weights
from serve_app.backends.images.files import open_images
from serve_app.config.route_options import IDS_MAY_BE_FOREIGN
from serve_app.core.errors import RequestError, describe
from serve_app.core.messages import Request
from serve_app.core.tensors import Array, read, strings

_TEXT, _COUNT = ("BYTES", 1), ("INT32", 1)
_MOST_ASPECT_RATIO = 200
_NO_TOKEN = -1
"""Fills the rows of `input_ids` that are shorter than the longest."""


class _SentenceBackend(TextEncoderBackend):
    kind: Any

    def load(self, folder: Path) -> tuple[Any, Any]:
        model = self.kind(
            str(folder),
            device=self.device,
            trust_remote_code=self.context.options.trust_remote_code,
            model_kwargs={"dtype": precision(self.context)},
        )
        return model.eval(), getattr(model, "tokenizer", None)

    def tokenize(self, rows: list[Any]) -> Features:
        prompt = self.model.prompts.get(self.model.default_prompt_name)
        with only_text():
            return dict(self.model.preprocess(rows, prompt=prompt))


class Embedding(_SentenceBackend):
    task, kind = "embedding", sentence_transformers.SentenceTransformer
    optional = ("text", "input_ids")

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context, folder)
        self.inputs = {"text": _TEXT, "input_ids": ("INT64", -1)}
        self.outputs = {"embedding": ("FP32", self.width), "num_tokens": _COUNT}

    def rows_of(self, request: Request) -> list[Any]:
        if len(request.inputs) != 1:
            raise RequestError("give either the input 'text' or 'input_ids'")
        if "text" in request.inputs:
            return texts_of(request, "text")
        if self.tokenizer is None:
            cure = "with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            raise RequestError(f"this model takes text, and no token ids; {cure}")
        rows = [row[row != _NO_TOKEN].tolist() for row in read(request.inputs["input_ids"])]
        if IDS_MAY_BE_FOREIGN in request.parameters and not self.context.options.allow_token_ids:
            with self.tokenizing:
                require_own_ids(self.tokenizer, rows)
        if not all(0 < len(row) <= self.longest for row in rows):
            raise RequestError(f"an input has from 1 to {self.longest} tokens")
        count = len(self.tokenizer)
        if not all(0 <= min(row) <= max(row) < count for row in rows):
            raise RequestError(f"a token of this model is from 0 to {count - 1}")
        return rows

    def tokenize(self, rows: list[Any]) -> Features:
        if isinstance(rows[0], str):
            return super().tokenize(rows)
        return dict(self.tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    def forward(self, model: Any, features: Features) -> torch.Tensor:
        embeddings: torch.Tensor = model(features)["sentence_embedding"]
        return embeddings[:, : model.truncate_dim]

    def run(self, rows: list[Any]) -> dict[str, Array]:
        return dict(zip(self.outputs, self.encode(rows), strict=True))


class Reranking(_SentenceBackend):
    task, kind = "reranking", sentence_transformers.CrossEncoder

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context, folder)
        self.inputs = {"query": _TEXT, "document": _TEXT}
        self.outputs = {"score": ("FP32", self.width), "num_tokens": _COUNT}

    def sample(self, text: str) -> Any:
        return "a", text

    def rows_of(self, request: Request) -> list[Any]:
        return list(zip(texts_of(request, "query"), texts_of(request, "document"), strict=True))

    def forward(self, model: Any, features: Features) -> torch.Tensor:
        scores: torch.Tensor = model(features)["scores"]
        return scores.reshape(len(scores), -1)

    def run(self, rows: list[Any]) -> dict[str, Array]:
        logits, counts = self.encode(rows)
        scores = self.model.activation_fn(torch.from_numpy(logits).to(self.device))
        return {"score": scores.cpu().numpy(), "num_tokens": counts}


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
    task, optional = "text_classification", ("text_pair",)

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context, folder)
        self._classes = _Classes(self.model.config)
        self.inputs, self.outputs = {"text": _TEXT, "text_pair": _TEXT}, self._classes.outputs

    def load(self, folder: Path) -> tuple[Any, Any]:
        kind, options = transformers.AutoModelForSequenceClassification, self.context.options
        model = kind.from_pretrained(folder, **load_options(self.context)).to(self.device)
        has_cache = "use_cache" in inspect.signature(model.forward).parameters
        self._no_cache = {"use_cache": False} if has_cache else {}
        return model, transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=options.trust_remote_code
        )

    def rows_of(self, request: Request) -> list[Any]:
        texts = texts_of(request, "text")
        if "text_pair" not in request.inputs:
            return texts
        pairs = zip(texts, texts_of(request, "text_pair"), strict=True)
        return [(text, pair) if pair else text for text, pair in pairs]  # As the pipeline does.

    def tokenize(self, rows: list[Any]) -> Features:
        options = {"padding": len(rows) > 1, "truncation": True, "return_tensors": "pt"}
        return dict(self.tokenizer(rows, **options))

    def forward(self, model: Any, features: Features) -> torch.Tensor:
        logits: torch.Tensor = model(**features, **self._no_cache).logits
        return logits

    def run(self, rows: list[Any]) -> dict[str, Array]:
        return self._classes.of(self.encode(rows)[0])


class ImageClassification(EncoderBackend):
    max_rows, batch_rows = 256, 16

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__(context)
        kind = transformers.AutoModelForImageClassification
        with noting_missing() as missing:
            self._model = kind.from_pretrained(folder, **load_options(context)).to(self.device)
            self._processor = transformers.AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=context.options.trust_remote_code
            )
        self._classes = _Classes(self._model.config)
        self.inputs, self.outputs = {"image": _TEXT}, self._classes.outputs
        noise = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
        rows = [self._features(Image.fromarray(each)) for each in (noise[0], noise[1] // 4)]
        with torch.inference_mode():
            require_weights(missing, "image_classification", lambda: self._logits(rows[:1]))
            cause = self._obstacle_to_batches(rows)
        self._at_once = 1 if cause else self.batch_rows
        if cause:
            self.note_plain_way(cause)

    def _obstacle_to_batches(self, rows: list[Features]) -> str:
        alone = np.concatenate([self._logits([row]) for row in rows])
        try:
            is_wrong = differ(self._logits(rows), alone, tolerance(self._model))
        except Exception as error:
            return f"a batch fails with {describe(error)}"
        return "a batch changes its answers" if is_wrong else ""

    def rows_of(self, request: Request) -> list[Any]:
        images = open_images("image", read(request.inputs["image"]).reshape(-1).tolist())
        for image in images:  # Its shorter side is scaled up before the rest is cropped away.
            if max(image.size) > _MOST_ASPECT_RATIO * min(image.size):
                raise RequestError(f"an image is over {_MOST_ASPECT_RATIO} times as long as wide")
        return list(map(self._features, images))

    def _features(self, image: Image.Image) -> Features:
        return dict(self._processor(images=image, return_tensors="pt").to(self._model.dtype))

    def _logits(self, rows: list[Features]) -> Array:
        joined = {name: torch.cat([row[name] for row in rows]).to(self.device) for name in rows[0]}
        logits: Array = self._model(**joined).logits.float().cpu().numpy()
        return logits

    def run(self, rows: list[Any]) -> dict[str, Array]:
        logits = []
        for _, run in itertools.groupby(rows, key=lambda row: [x.shape for x in row.values()]):
            alike = list(run)
            for start in range(0, len(alike), self._at_once):
                logits.append(self._logits(alike[start : start + self._at_once]))
        return self._classes.of(np.concatenate(logits))


BACKENDS: dict[str, Callable[[Context, Path], Backend]] = {
    "embedding": Embedding,
    "reranking": Reranking,
    "text_classification": TextClassification,
    "image_classification": ImageClassification,
}

"""What the tasks that run a model once share: requests in, and batches of similar lengths."""

import abc
import itertools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from serve_app.backends.base import Backend, Context
from serve_app.backends.huggingface.loading import torch_device
from serve_app.config.model_config import ConfigError, data_type_for, datatype_of
from serve_app.core.errors import RequestError
from serve_app.core.messages import Request, Response, failure
from serve_app.core.tensors import Array, read
from serve_app.scheduling.job import Job, OpenStream
from serve_app.telemetry import stages

MAX_ROWS = 2048
"""The most texts in a request, as in OpenAI's API."""
_BATCH_ROWS = 128
"""The rows that are gathered from several requests. More would only delay the first of them."""
_TOKENIZED_AT_ONCE = 256
_TOKENS_AT_ONCE = {"cpu": 512, "cuda": 32_768}
"""A CPU is fastest while the activations fit its cache, and small batches need little padding."""

Features = dict[str, Any]
Tensors = Mapping[str, tuple[str, int]]
"""By name: the datatype, and the size of a row."""


class EncoderBackend(Backend):
    inputs: Tensors
    optional: tuple[str, ...] = ()
    outputs: Tensors
    max_rows, batch_rows = MAX_ROWS, _BATCH_ROWS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.device = torch_device(context)
        self._tokenizing = threading.Lock()  # A tokenizer changes its own settings as it runs.

    @abc.abstractmethod
    def rows_of(self, request: Request) -> list[Any]:
        """A request's texts, pairs or images. Raises RequestError."""

    @abc.abstractmethod
    def run(self, rows: list[Any]) -> dict[str, Array]:
        """Every output, with a row for each."""

    def complete_config(self) -> None:
        config = self.context.config
        config.max_batch_size = config.max_batch_size or self.max_rows
        if not config.WhichOneof("scheduling_choice"):
            rows = min(self.batch_rows, config.max_batch_size)
            config.dynamic_batching.preferred_batch_size.append(rows)
        for entries, tensors in ((config.input, self.inputs), (config.output, self.outputs)):
            for name, (datatype, size) in ({} if entries else tensors).items():
                entry = entries.add(name=name, data_type=data_type_for(datatype), dims=[size])
                if tensors is self.inputs:
                    entry.optional, entry.allow_ragged_batch = name in self.optional, size == -1

    def start(self) -> None:
        config = self.context.config
        if not config.max_batch_size:
            raise ConfigError("max_batch_size must be above 0", "max_batch_size")
        for kind, tensors in (("input", self.inputs), ("output", self.outputs)):
            for entry in getattr(config, kind):
                if tensors.get(entry.name, [""])[0] != datatype_of(entry):
                    has = ", ".join(f"{name} ({each[0]})" for name, each in tensors.items())
                    cause = f"{kind} {entry.name!r} is not as the model has it, which has {has}"
                    raise ConfigError(cause, kind, f'"{entry.name}"')

    def execute(self, batch: list[Job], open_stream: OpenStream) -> list[Response]:
        rows: list[Any] = []
        shares: list[slice | Response] = []
        for job in batch:
            try:
                own = self.rows_of(job.request)
                shares.append(slice(len(rows), len(rows) + len(own)))
                rows += own
            except RequestError as error:
                shares.append(failure(str(error), error.code))
        stages.model_begins()
        with torch.inference_mode():
            outputs = self.run(rows) if rows else {}
        stages.model_ends()
        return [
            Response({name: outputs[name][share] for name in job.request.outputs})
            if isinstance(share, slice)
            else share
            for job, share in zip(batch, shares, strict=True)
        ]


class TextEncoderBackend(EncoderBackend):
    @abc.abstractmethod
    def tokenize(self, rows: list[Any]) -> Features:
        """The model's arguments for these rows, truncated and padded as its own library does."""

    @abc.abstractmethod
    def forward(self, features: Features) -> torch.Tensor: ...

    def encode(self, rows: list[Any]) -> tuple[Array, Array]:
        """What `forward` gives for each row, and its number of tokens."""
        by_length = sorted(range(len(rows)), key=lambda index: _sorting_key(rows[index]))
        places: list[int] = []
        results, counts = [], []
        for group in _alike(by_length, rows):
            with self._tokenizing:
                features = self.tokenize([rows[index] for index in group])
            for chosen, part, lengths in _batches(features, len(group), self.device):
                places += (group[index] for index in chosen)
                results.append(self.forward(part).float().cpu().numpy())
                counts += lengths
        order = np.argsort(places)
        return np.concatenate(results)[order], np.array(counts, np.int32)[order, None]


def texts_of(request: Request, name: str) -> list[str]:
    try:
        return [item.decode() for item in read(request.inputs[name]).flat]
    except UnicodeDecodeError:
        raise RequestError(f"input {name!r} must be UTF-8 text") from None


def _sorting_key(row: Any) -> tuple[str, int]:
    return type(row).__name__, sum(map(len, row)) if isinstance(row, tuple) else len(row)


def _alike(indices: list[int], rows: list[Any]) -> Iterator[list[int]]:
    """Groups that can be tokenized together: all texts, all pairs or all lists of tokens."""
    for _, run in itertools.groupby(indices, key=lambda index: type(rows[index])):
        group = list(run)
        for start in range(0, len(group), _TOKENIZED_AT_ONCE):
            yield group[start : start + _TOKENIZED_AT_ONCE]


def _batches(
    features: Features, count: int, device: str
) -> Iterator[tuple[list[int], Features, list[int]]]:
    """Split padded features into batches, longest first, each without the padding it can spare.

    Yields the rows of each, its features, and the tokens in each of its rows.
    """
    mask = features.get("attention_mask")
    if mask is None:  # A model with no transformer, which needs no padding.
        yield list(range(count)), _on(device, features), [0] * count
        return
    lengths, order = mask.sum(dim=1).sort(descending=True, stable=True)
    start = 0
    while start < count:
        end = start + max(1, _TOKENS_AT_ONCE[device] // max(1, int(lengths[start])))
        chosen = order[start:end]
        used = mask[chosen].any(dim=0)
        part = dict(features)
        for name, value in features.items():
            if isinstance(value, torch.Tensor) and value.shape[:2] == mask.shape:
                part[name] = value[chosen][:, used]
        yield chosen.tolist(), _on(device, part), lengths[start:end].tolist()
        start = end


def _on(device: str, features: Features) -> Features:
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in features.items()}

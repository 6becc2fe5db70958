"""A model's files: fetching them from the Hub, and what task they tell."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from serve_app.backends.base import Context
from serve_app.config.hub_source import HubSource
from serve_app.config.serve_options import Task
from serve_app.core.errors import TRANSIENT, LoadError, TransientLoadError, describe

_NEEDED = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.safetensors"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*", "runs/*"]
_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "text_classification",
    "ForImageClassification": "image_classification",
    "ForCausalLM": "generation",
    "LMHeadModel": "generation",
    "ForMaskedLM": "embedding",
    "Model": "embedding",
}
"""By the ending of the architecture's name."""


def local_folder(context: Context) -> Path:
    if context.options.source is None:
        return context.file.parent
    source = HubSource.parse(context.options.source)
    folder = _download(source, [*_NEEDED, "*.py"] if context.options.trust_remote_code else _NEEDED)
    if not any(folder.glob("*.safetensors")):
        _download(source, ["*pytorch_model*.bin"])
    return folder


def _download(source: HubSource, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                source.id,
                revision=source.revision,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_FORMATS,
            )
        )
    except errors.RevisionNotFoundError:
        raise LoadError(f"{source} has no such revision") from None
    except errors.RepositoryNotFoundError:
        cause = f"{source} does not exist, or is private or gated"
        raise LoadError(f"{cause}; for access, set the variable HF_TOKEN") from None
    except Exception as error:  # Those of HTTP, of the disk and of the cache share no base.
        cause = f"{source} cannot be downloaded: {describe(error)}"
        status = getattr(getattr(error, "response", None), "status_code", 500)
        if status < 429 or huggingface_hub.is_offline_mode():
            raise LoadError(cause) from None
        raise TransientLoadError(f"{cause} ({TRANSIENT})") from None


def read_json(file: Path) -> Any:
    """The file's content, or an empty object if there is no such file."""
    try:
        return json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON: {error}") from None


def require_tokenizer(folder: Path) -> None:
    """Transformers would make an empty one, and the model would answer nonsense."""
    names = ("tokenizer*", "vocab*", "*.model", "*.tiktoken")
    if not any(any(folder.glob(within + name)) for within in ("", "*/") for name in names):
        cause = "its folder has no tokenizer's files"
        raise LoadError(f"{cause}; write them there with tokenizer.save_pretrained")


def task_of(folder: Path) -> Task:
    kind = read_json(folder / "config_sentence_transformers.json").get("model_type")
    if kind == "CrossEncoder":
        return "reranking"
    if kind in (None, "SentenceTransformer") and (folder / "modules.json").exists():
        return "embedding"
    config = read_json(folder / "config.json")
    (architecture, *_) = (kind and [kind]) or config.get("architectures") or ["nameless"]
    task = next((task for end, task in _TASKS.items() if architecture.endswith(end)), None)
    if task is None:
        known = ", ".join(dict.fromkeys([*_TASKS.values(), "reranking"]))
        cause = f"its architecture, {architecture}, is for none of the tasks {known}"
        raise LoadError(f"{cause}; if it can do one, name that as `task` in serve.yaml")
    labels = len(config.get("id2label", ())) or config.get("num_labels")
    return "reranking" if task == "text_classification" and labels == 1 else task

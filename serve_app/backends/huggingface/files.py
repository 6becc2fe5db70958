"""A model's files: fetching them from the Hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from serve_app.backends.base import Context
from serve_app.config.hub_source import HubSource
from serve_app.core.errors import TRANSIENT, LoadError, TransientLoadError, describe

_NEEDED = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.safetensors"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*", "runs/*"]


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

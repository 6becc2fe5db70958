"""What task a model's files tell."""

from pathlib import Path

from serve_app.backends.huggingface.files import read_json
from serve_app.config.serve_options import Task
from serve_app.core.errors import LoadError

_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "text_classification",
    "ForImageClassification": "image_classification",
    "ForCausalLM": "generation",
    "LMHeadModel": "generation",
    "ForMaskedLM": "embedding",
    "Model": "embedding",
}
"""By the ending of the architecture's name."""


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

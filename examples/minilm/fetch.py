"""Fetch the weights and the tokenizer of Xenova/all-MiniLM-L6-v2 from Hugging Face."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
FILES = {"onnx/model.onnx": "minilm/1/model.onnx", "tokenizer.json": "tokenize/1/tokenizer.json"}


def fetch(repository: Path) -> None:
    for name, place in FILES.items():
        target = repository / place
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(hf_hub_download(HUB_MODEL, name), f"{target}.part")).rename(target)


if __name__ == "__main__":
    fetch(Path(__file__).parent / "models")

"""Fetch Xenova/all-MiniLM-L6-v2 from Hugging Face into a model repository. It needs no config."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"


def fetch(repository: Path) -> None:
    target = repository / "minilm/1/model.onnx"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = shutil.copyfile(hf_hub_download(HUB_MODEL, "onnx/model.onnx"), f"{target}.part")
        Path(partial).rename(target)


if __name__ == "__main__":
    fetch(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "models")

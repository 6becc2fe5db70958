"""The public models that tests use. Run as a module, this fetches them all into the cache."""

from huggingface_hub import snapshot_download

_PYTORCH = ["*.json", "*.txt", "model.safetensors"]
FILES = {
    "Xenova/all-MiniLM-L6-v2": ["onnx/model.onnx", "tokenizer.json"],
    "sentence-transformers/all-MiniLM-L6-v2": _PYTORCH,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _PYTORCH,
    "timm/resnet18.a1_in1k": ["model.safetensors"],
}


def fetch(model):
    """The folder of its files."""
    return snapshot_download(model, allow_patterns=FILES[model])


if __name__ == "__main__":
    for model in FILES:
        fetch(model)

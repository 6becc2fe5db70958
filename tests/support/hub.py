"""The public models that tests use. Run as a module, this fetches them all into the cache."""

from huggingface_hub import hf_hub_download

FILES = {"Xenova/all-MiniLM-L6-v2": ["onnx/model.onnx", "tokenizer.json"]}

if __name__ == "__main__":
    for model, files in FILES.items():
        for file in files:
            hf_hub_download(model, file)

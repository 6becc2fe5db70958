"""Answers a prompt with a small language model from Hugging Face, a word at a time."""

import json

import numpy as np
import triton_python_backend_utils as pb
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

MOST_TOKENS = 1024


class Streamer(TextStreamer):
    def __init__(self, tokenizer, sender):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.sender = sender

    def on_finalized_text(self, text, stream_end=False):
        if text:
            output = pb.Tensor("text_output", np.array([text], object))
            self.sender.send(pb.InferenceResponse([output]))


class TritonPythonModel:
    def initialize(self, args):
        name = json.loads(args["model_config"])["parameters"]["model"]["string_value"]
        device = "cuda" if args["model_instance_kind"] == "GPU" else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)

    def execute(self, requests):
        for request in requests:
            self.answer(request, request.get_response_sender())

    def answer(self, request, sender):
        prompt = pb.get_input_tensor_by_name(request, "text_input").as_numpy().item()
        limit = pb.get_input_tensor_by_name(request, "max_tokens")
        chat = [{"role": "user", "content": prompt.decode(errors="replace")}]
        inputs = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, truncation=True, return_tensors="pt"
        )
        self.model.generate(
            **inputs.to(self.model.device),
            max_new_tokens=min(limit.as_numpy().item() if limit else 128, MOST_TOKENS),
            do_sample=False,
            streamer=Streamer(self.tokenizer, sender),
            stopping_criteria=[lambda *_, **__: sender.is_cancelled()],
        )
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

"""Language models. `backend.py` maps requests to an `Engine`: vLLM, or Transformers' own."""

"""OpenAI's JSON to tensors and back. Tokenizers and chat templates stay in the replicas."""

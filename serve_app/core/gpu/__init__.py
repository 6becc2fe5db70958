"""Tensors in a GPU's memory. CUDA is started only when the first such tensor appears."""

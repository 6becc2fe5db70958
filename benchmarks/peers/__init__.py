"""The add-and-subtract model on the servers that cannot load a Triton repository."""

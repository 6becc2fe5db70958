"""Reading a Triton model repository. Nothing here runs code from it."""

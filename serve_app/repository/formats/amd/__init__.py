"""AMD Inference Server's model folders, read into Triton's config."""

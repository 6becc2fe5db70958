"""Other servers' repository formats, translated into Triton's config."""

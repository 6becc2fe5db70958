"""A model's own packages: from a requirements file, or from Triton's EXECUTION_ENV_PATH."""

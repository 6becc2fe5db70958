"""The deployment that runs one version of one model, or a pool of models."""

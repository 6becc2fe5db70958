"""The deployment that runs one version of one model."""

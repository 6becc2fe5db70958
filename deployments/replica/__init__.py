"""The deployment that runs a pool: many models, or one version of one."""

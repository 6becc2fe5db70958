"""Using models from Python: in this process, or through a handle to a cluster."""

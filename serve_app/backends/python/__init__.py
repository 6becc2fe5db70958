"""The Python backend, and what `triton_python_backend_utils` offers the models it runs."""

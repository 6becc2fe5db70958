"""Fuzzing of Manta's own parsers, with atheris: `python -m tests.fuzz [TARGET] [SECONDS]`.

What it finds belongs in `tests/serve_app/test_bad_input.py`, which runs the same targets.
"""

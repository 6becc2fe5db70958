"""`manta tune`: `command.py` runs the `search.py`, whose every `trial.py` is a process.

`placement.py` then tries the model in the ingress.
"""

"""`manta check`: `command.py` reads the models, and `trial.py` loads and asks one."""

"""The commands that run models themselves, with no ports: check, tune and score."""

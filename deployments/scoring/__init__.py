"""`manta score`: `readers.py` gives tables, `scorer.py` adds outputs, `writers.py` saves them."""

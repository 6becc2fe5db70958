"""`manta score`: a reader gives a file's rows, `scorer.py` their outputs, a writer saves both."""

"""Measures Manta beside Triton: `make bench`."""

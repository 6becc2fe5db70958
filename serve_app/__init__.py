"""Manta's inference server, which imports no Ray. Every module in this package is internal."""

__version__ = "0.1.0"

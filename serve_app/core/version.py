"""The release. Raise it when a class that the manager pickles for its successor changes."""

__version__ = "0.5.0"

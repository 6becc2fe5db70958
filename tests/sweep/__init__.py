"""Serves every kind of model that a library has, and compares each answer with the library's own.

A module named in `families.py` gives the cases, `case.py` runs one, and `make sweep` runs them all.
"""

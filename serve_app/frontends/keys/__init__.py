"""API keys. With none configured, nothing here is on a request's way.

`gates.py` finds a request's key in `key_store.py`, and passes the request to a front end of that
key's own, which knows the server only through `scoped_plane.py`.
"""

"""Everything that touches Ray. Only `app.build_app` and `handle.connect` are public."""

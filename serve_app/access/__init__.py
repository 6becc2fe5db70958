"""Who may call the server, and what of their headers reaches a model."""

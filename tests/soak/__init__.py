"""`make soak`: mixed traffic with every answer checked, while the server is reloaded and hurt."""

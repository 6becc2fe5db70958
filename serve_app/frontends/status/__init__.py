"""The status page: its files, and the report that it polls."""

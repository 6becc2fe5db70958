"""What happens to a request between its arrival at a model and its execution."""

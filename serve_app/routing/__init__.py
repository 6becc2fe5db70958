"""From a model's name to the servable that takes its requests."""

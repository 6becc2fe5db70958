"""Model control: which models are loaded, and the way from one set of them to the next."""

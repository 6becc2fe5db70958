"""Statistics, metrics and traces: what each process counts, and how that is summed and shown."""

"""The deployment that runs model control, and tells callers where the replicas are."""

"""The `manta` command. It imports no Ray: its caller hands it the ways onto a cluster."""

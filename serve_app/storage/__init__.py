"""Where bytes lie: local folders, object stores, the node's cache and clients' shared memory."""

"""Many models in one process, of which only those in use need be in memory."""

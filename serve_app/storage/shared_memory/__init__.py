"""Shared memory: tensors that clients on this node keep in /dev/shm, or on a GPU."""

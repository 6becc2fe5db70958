"""System shared memory: tensors that clients on this node keep in /dev/shm."""

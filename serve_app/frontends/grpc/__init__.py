"""The gRPC server and its methods."""

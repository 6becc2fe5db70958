"""The HTTP and gRPC servers: thin codecs over the data plane."""

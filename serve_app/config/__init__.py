"""What users write: the server's settings, `config.pbtxt` and `serve.yaml`."""

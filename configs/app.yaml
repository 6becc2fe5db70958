# serve run configs/app.yaml

# Manta opens its own ports, so Serve's proxy would only be in the way.
proxy_location: Disabled

logging_config:
  log_level: WARNING

applications:
  - name: manta
    import_path: deployments.app:build_app
    route_prefix: null
    # The settings of docs/settings.md.
    args:
      model_repository: examples/digits/models
      http_address: 127.0.0.1
      http_port: 8000
      grpc_address: 127.0.0.1
      grpc_port: 8001

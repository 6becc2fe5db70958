"""Where the `manta` command starts. The command itself is in `serve_app/cli/`."""

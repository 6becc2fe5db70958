"""Everything that touches Ray. Only `deployments.app:build_app` is public."""

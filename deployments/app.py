"""The entry point for a Serve config: `deployments.app:build_app`."""

from typing import Any

from pydantic import ValidationError
from ray import serve

from deployments.application import application
from serve_app.config.settings import Settings
from serve_app.config.strict import explain


def build_app(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config. `args` are the settings."""
    try:
        settings = Settings.model_validate(args)
    except ValidationError as error:
        raise ValueError(f"the application's args are wrong: {explain(error)}") from None
    return application(settings, quiet=False)

"""Which environment a model asks for, if any."""

from serve_app.config.model_config import ModelConfig, runs_on
from serve_app.config.serve_options import ServeOptions
from serve_app.repository.environments.packed import PARAMETER, read_packed
from serve_app.repository.environments.requirements_file import read_requirements
from serve_app.repository.environments.spec import EnvironmentSpec
from serve_app.storage.folder import Folder

_ANOTHER_PYTHON = {"pip", "uv", "conda", "py_executable", "container", "image_uri"}


def read_environment(
    folder: Folder,
    config: ModelConfig,
    options: ServeOptions,
    warnings: list[str],
    shared: str = "",
) -> EnvironmentSpec | None:
    """`shared` is the archive of the model's backend, for a model that names no environment."""
    if config.platform == "ensemble":
        return None
    packed = ""
    if runs_on(config) == "python" and PARAMETER in config.parameters:
        packed = config.parameters[PARAMETER].string_value.strip()
    spec: EnvironmentSpec
    if options.requirements:
        if packed:  # So one folder can serve both Triton and Manta.
            warnings.append(f"{options.requirements} is used in place of {PARAMETER}")
        spec = read_requirements(folder, options.requirements)
    elif packed or shared:
        spec = read_packed(folder, packed or shared)
    else:
        return None
    if others := _ANOTHER_PYTHON & (options.ray_actor_options.runtime_env or {}).keys():
        raise spec.fault(f"it cannot be combined with runtime_env.{min(others)}")
    return spec

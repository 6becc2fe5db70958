"""Which environment a model asks for, if any."""

from serve_app.environments.packed import PARAMETER, read_packed
from serve_app.environments.recipe import Recipe
from serve_app.environments.requirements_file import read_requirements
from serve_app.repository.config import ModelConfig, runs_on
from serve_app.repository.folder import Folder
from serve_app.repository.serve_options import ServeOptions

_ANOTHER_PYTHON = {"pip", "uv", "conda", "py_executable", "container", "image_uri"}


def read_environment(
    folder: Folder,
    config: ModelConfig,
    options: ServeOptions,
    warnings: list[str],
    shared: str = "",
) -> Recipe | None:
    """`shared` is the archive of the model's backend, for a model that names no environment."""
    if config.platform == "ensemble":
        return None
    packed = ""
    if runs_on(config) == "python" and PARAMETER in config.parameters:
        packed = config.parameters[PARAMETER].string_value.strip()
    recipe: Recipe
    if options.requirements:
        if packed:  # So one folder can serve both Triton and Manta.
            warnings.append(f"{options.requirements} is used in place of {PARAMETER}")
        recipe = read_requirements(folder, options.requirements)
    elif packed or shared:
        recipe = read_packed(folder, packed or shared)
    else:
        return None
    if others := _ANOTHER_PYTHON & (options.ray_actor_options.runtime_env or {}).keys():
        raise recipe.fault(f"it cannot be combined with runtime_env.{min(others)}")
    return recipe

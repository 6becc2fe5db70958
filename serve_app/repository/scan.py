"""Finding the models in a set of repositories, and which of their versions to load."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.errors import LoadError
from serve_app.repository import support
from serve_app.repository.config import (
    CONFIG_FILE,
    ConfigError,
    ModelConfig,
    apply_defaults,
    choose_backend,
    parse_config,
)
from serve_app.repository.ensemble_plan import order_steps
from serve_app.repository.serve_options import ServeOptions, parse_options
from serve_app.repository.validation import validate_complete, validate_model
from serve_app.settings import Settings

OPTIONS_FILE = "serve.yaml"
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_MISNAMED = re.compile(r"(config\.pbtxt|serve\.ya?ml)(\.txt)?", re.IGNORECASE)


@dataclass
class ModelSource:
    """A model as its folder describes it. Its backend may still complete the config."""

    directory: Path
    config: ModelConfig
    options: ServeOptions
    versions: list[int]
    labels: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == "ensemble")


def check_repositories(settings: Settings) -> None:
    for root in settings.model_repository:
        if not root.is_dir():
            why = "is not a folder" if root.exists() else "does not exist"
            raise LoadError(f"the model repository {root} {why}")
        if (root / CONFIG_FILE).is_file() and _versions_present(root):
            raise LoadError(f"{root} is one model; the repository is the folder that holds it")


def scan(settings: Settings) -> dict[str, ModelSource | LoadError]:
    """Every model to load, by name: what its folder says, or why that cannot be used."""
    check_repositories(settings)
    folders: dict[str, list[Path]] = {}
    for root in settings.model_repository:
        try:
            for path in sorted(root.iterdir()):
                if path.is_dir() and not path.name.startswith(".") and path.name != "__pycache__":
                    folders.setdefault(path.name, []).append(path)
        except OSError as error:
            raise LoadError(f"the model repository {root} cannot be read: {error}") from None
    chosen = settings.model_control_mode == "explicit" and settings.load_model != ["*"]
    wanted = list(dict.fromkeys(settings.load_model) if chosen else folders)

    found: dict[str, ModelSource | LoadError] = {}
    for name in wanted:  # An ensemble adds its steps to this list.
        paths = folders.get(name, [])
        try:
            if len(paths) != 1:
                places = " and ".join(str(path.parent) for path in paths) or "no repository"
                raise LoadError(f"a model of this name is in {places}")
            source = found[name] = read_model(paths[0], settings)
            for step in source.config.ensemble_scheduling.step:
                if step.model_name in folders and step.model_name not in wanted:
                    wanted.append(step.model_name)
        except (LoadError, OSError) as error:
            found[name] = LoadError(str(error))
    return found


def read_model(directory: Path, settings: Settings) -> ModelSource:
    file = directory / CONFIG_FILE
    if not file.exists() and settings.disable_auto_complete_config:
        raise LoadError(f"{file} is missing, and disable_auto_complete_config is set")
    config = parse_config(file) if file.exists() else ModelConfig()
    source = ModelSource(directory, config, _read_options(directory, settings), [])
    for path in sorted(directory.iterdir()):
        if _MISNAMED.fullmatch(path.name) and path.name not in (CONFIG_FILE, OPTIONS_FILE):
            source.warnings.append(f"{path} is not read: name it {CONFIG_FILE} or {OPTIONS_FILE}")
        elif path.is_dir() and path.name.isdigit() and not _VERSION.fullmatch(path.name):
            source.warnings.append(f"{path} is not a version: drop the leading zeros")
    misnamed = list(source.warnings)
    try:
        _interpret(source, settings)
    except ConfigError as error:
        # A misnamed file or folder is often the cause.
        raise LoadError("; ".join([str(error.located(file)), *misnamed])) from None
    return source


def _interpret(source: ModelSource, settings: Settings) -> None:
    config, directory = source.config, source.directory
    if config.name not in ("", directory.name):
        message = f"the name {config.name!r} differs from the folder's, {directory.name!r}"
        raise ConfigError(message, "name")
    config.name = directory.name
    present = _versions_present(directory)
    if config.HasField("ensemble_scheduling"):
        present = present or [1]  # Its version's folder is empty, and git keeps no such folder.
    elif not present:
        raise LoadError(f"{directory} has no version: put the model's file in a folder named 1")
    choose_backend(config, {path.name for path in directory.glob(f"{present[-1]}/*")})
    validate_model(config)
    support.refuse_unsupported(config)
    file = directory / CONFIG_FILE
    for name in dict.fromkeys(support.ignored_fields(config)):
        source.warnings.append(f"{file}: {name} has no effect in Manta")
    apply_defaults(config)
    if settings.disable_auto_complete_config or source.is_ensemble:
        validate_complete(config)
    if source.is_ensemble:
        order_steps(config)
        for entry in (*config.input, *config.output):
            entry.ClearField("reshape")
        if (directory / OPTIONS_FILE).exists():
            source.warnings.append(f"{OPTIONS_FILE} has no effect: an ensemble has no replicas")
    _choose_versions(source, present)
    _read_labels(source)


def _read_options(directory: Path, settings: Settings) -> ServeOptions:
    file = directory / OPTIONS_FILE
    options = parse_options(file.read_bytes(), file) if file.exists() else ServeOptions()
    return options.over(settings.model_defaults)


def _versions_present(directory: Path) -> list[int]:
    folders = (path.name for path in directory.iterdir() if path.is_dir())
    return sorted(int(name) for name in folders if _VERSION.fullmatch(name))


def _choose_versions(source: ModelSource, present: list[int]) -> None:
    policy = source.config.version_policy
    if policy.HasField("specific"):
        source.versions = [version for version in present if version in policy.specific.versions]
        for version in sorted(set(policy.specific.versions) - set(present)):
            source.warnings.append(f"version_policy names version {version}, which has no folder")
    elif policy.HasField("latest"):
        source.versions = present[max(0, len(present) - policy.latest.num_versions) :]
    else:
        source.versions = present
    if not source.versions:
        message = f"version_policy selects none of the versions present, {present}"
        raise ConfigError(message, "version_policy")


def _read_labels(source: ModelSource) -> None:
    for output in source.config.output:
        if not output.label_filename:
            continue
        file = source.directory / output.label_filename
        try:
            lines = file.read_text("utf-8-sig").rstrip().split("\n")
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise ConfigError(
                f"the labels of output {output.name!r} cannot be read from {file}: {cause}",
                f'"{output.label_filename}"',
            ) from None
        # A label's line is its index, so a stray line shifts every label after it.
        source.labels[output.name] = [line.strip() for line in lines]
        classes = math.prod(output.dims) if output.dims and -1 not in output.dims else len(lines)
        if classes != len(lines):
            source.warnings.append(
                f"{file} has {len(lines)} lines, but output {output.name!r} has {classes} classes"
            )

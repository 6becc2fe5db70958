"""Reading a model's folder: its config, its options, and which of its versions to load."""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from serve_app.config.model_config import (
    CONFIG_FILE,
    PYTHON_RUNTIME,
    ConfigError,
    ConfigFile,
    ModelConfig,
    apply_defaults,
    choose_backend,
)
from serve_app.config.serve_options import ServeOptions, parse_options
from serve_app.config.settings import Settings
from serve_app.config.validation import validate_complete, validate_model
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId
from serve_app.repository import checksums, custom_backends, support
from serve_app.repository.ensemble_plan import order_steps
from serve_app.repository.environments.reading import read_environment
from serve_app.repository.environments.spec import EnvironmentSpec
from serve_app.repository.formats import other_servers
from serve_app.storage.folder import VERSION, Folder

OPTIONS_FILE = "serve.yaml"
_MISNAMED = re.compile(r"(config\.pbtxt|serve\.ya?ml)(\.txt)?", re.IGNORECASE)


@dataclass
class ModelSource:
    """A model as its folder describes it. Its backend may still complete the config."""

    id: ModelId
    folder: Folder
    file: ConfigFile
    config: ModelConfig
    options: ServeOptions
    overridden: bool = False
    versions: list[int] = field(default_factory=list)
    labels: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    environment: EnvironmentSpec | None = None
    custom_backend: custom_backends.CustomBackend | None = None

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == "ensemble")


def read_model(
    folder: Folder, settings: Settings, namespace: str = "", override: ModelConfig | None = None
) -> ModelSource:
    """`override` stands in for the folder's config."""
    try:
        warnings: list[str] = []
        own = functools.cache(functools.partial(_config_file, folder, settings))
        translated = None if override is not None else other_servers.translate(folder, own)
        if translated:
            folder, file, config, warnings = translated
        elif override is None:
            file, config = own(), _parse(folder, own(), settings)
        else:
            file, config = ConfigFile(f"the config given for {folder.name}", ""), ModelConfig()
            config.CopyFrom(override)
        children = folder.children()
        if translated and config.HasField("ensemble_scheduling"):
            children -= {OPTIONS_FILE}  # It is that of the steps, which share the folder.
        options = _read_options(folder, children)
        source = ModelSource(ModelId(folder.name, namespace), folder, file, config, options)
        source.overridden = override is not None
        misnamed = _misnamed(folder, children)
        source.warnings += warnings + misnamed
        try:
            _interpret(source, children, settings)
        except ConfigError as error:
            # A misnamed file or folder is often the cause.
            raise LoadError("; ".join([str(file.locate(error)), *misnamed])) from None
    except OSError as error:
        raise LoadError(str(error)) from None
    return source


def _config_file(folder: Folder, settings: Settings) -> ConfigFile:
    children, chosen = folder.children(), f"{settings.model_config_name}.pbtxt"
    if settings.model_config_name and "configs/" in children:  # noqa: SIM102
        if chosen in folder.children("configs"):
            return ConfigFile.of(folder.path(f"configs/{chosen}"), folder.read(f"configs/{chosen}"))
    if CONFIG_FILE in children:
        return ConfigFile.of(folder.path(CONFIG_FILE), folder.read(CONFIG_FILE))
    return ConfigFile(folder.location, None)


def _parse(folder: Folder, file: ConfigFile, settings: Settings) -> ModelConfig:
    if file.text is None and settings.disable_auto_complete_config:
        path = folder.path(CONFIG_FILE)
        raise LoadError(f"{path} is missing, and disable_auto_complete_config is set")
    return file.parse()


def _read_options(folder: Folder, children: set[str]) -> ServeOptions:
    if OPTIONS_FILE not in children:
        return ServeOptions()
    return parse_options(folder.read(OPTIONS_FILE), folder.path(OPTIONS_FILE))


def _misnamed(folder: Folder, children: set[str]) -> list[str]:
    found = []
    for child in sorted(children):
        path = folder.path(child.rstrip("/"))
        if _MISNAMED.fullmatch(child) and child not in (CONFIG_FILE, OPTIONS_FILE):
            found.append(f"{path} is not read: name it {CONFIG_FILE} or {OPTIONS_FILE}")
        elif re.fullmatch(r"0\d+/", child):
            found.append(f"{path} is not a version: drop the leading zeros")
    return found


def _interpret(source: ModelSource, children: set[str], settings: Settings) -> None:
    config, folder = source.config, source.folder
    if config.name not in ("", folder.name):
        message = f"the name {config.name!r} differs from the folder's, {folder.name!r}"
        raise ConfigError(message, "name")
    config.name = folder.name
    present = sorted(int(child[:-1]) for child in children if VERSION.fullmatch(child))
    files: set[str] = set()
    if config.HasField("ensemble_scheduling"):
        present = present or [1]  # Its version's folder is empty, and git keeps no such folder.
    elif present:
        files = {child.rstrip("/") for child in folder.children(str(present[-1]))}
    else:
        cause = "has no version: put the model's file in a folder named 1"
        raise LoadError(f"{folder.location} {cause}")
    choose_backend(config, files)
    settle_config(source, settings, present)
    if source.is_ensemble and OPTIONS_FILE in children:
        source.warnings.append(f"{OPTIONS_FILE} has no effect: an ensemble has no replicas")
    _choose_versions(source, present)
    if source.custom_backend:
        source.custom_backend.require(source.versions)
    _read_labels(source)
    shared = source.custom_backend.environment() if source.custom_backend else ""
    source.environment = read_environment(folder, config, source.options, source.warnings, shared)


def settle_config(source: ModelSource, settings: Settings, versions: Iterable[int] = ()) -> None:
    """Check and fill in what needs no file but a backend's own."""
    config = source.config
    validate_model(config)
    _settle_runtime(source, settings, versions)
    checksums.wanted(config)
    for name in dict.fromkeys(support.ignored_fields(config, settings)):
        source.warnings.append(f"{source.file.path}: {name} has no effect in Manta")
    apply_defaults(config)
    if settings.disable_auto_complete_config or source.is_ensemble:
        validate_complete(config)
    if source.is_ensemble:
        order_steps(config)
        for entry in (*config.input, *config.output):
            entry.ClearField("reshape")
    stateful = config.HasField("sequence_batching")
    if stateful and source.options.autoscaling_config is not None:
        source.warnings.append("autoscaling_config has no effect: sequences need fixed replicas")
    source.options = source.options.over(settings.model_defaults)
    if stateful:
        source.options = source.options.model_copy(update={"autoscaling_config": None})


def _settle_runtime(source: ModelSource, settings: Settings, versions: Iterable[int]) -> None:
    """From here on, `runtime` is set for a user's own backend, and for no other."""
    config = source.config
    found = custom_backends.find(config, source.folder, versions, settings.backend_directory)
    if config.runtime and not found:
        seeks = config.runtime == PYTHON_RUNTIME and config.backend not in ("", "python")
        why = f" (--backend-directory has no {config.backend}/{PYTHON_RUNTIME})" * seeks
        source.warnings.append(f"{source.file.path}: runtime{why} has no effect in Manta")
    source.custom_backend, config.runtime = found, PYTHON_RUNTIME if found else ""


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
        file = source.folder.path(output.label_filename)
        try:
            text = source.folder.read(output.label_filename).decode("utf-8-sig")
        except (OSError, ValueError) as error:
            is_os = isinstance(error, OSError)
            cause = getattr(error, "strerror", None) or error if is_os else "it is not UTF-8 text"
            raise ConfigError(
                f"the labels of output {output.name!r} cannot be read from {file}: {cause}",
                f'"{output.label_filename}"',
            ) from None
        # A label's line is its index, so a stray line shifts every label after it.
        lines = re.split(r"\r\n?|\n", text.rstrip())
        source.labels[output.name] = [line.strip() for line in lines]
        classes = math.prod(output.dims) if output.dims and -1 not in output.dims else len(lines)
        if classes != len(lines):
            source.warnings.append(
                f"{file} has {len(lines)} lines, but output {output.name!r} has {classes} classes"
            )

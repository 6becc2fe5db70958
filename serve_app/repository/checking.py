"""Finding the faults in models without loading them."""

import ast
import copy
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from serve_app.backends import BACKENDS
from serve_app.config.model_config import (
    ConfigError,
    ConfigFile,
    ModelConfig,
    choose_backend,
    data_type_for,
    runs_on,
)
from serve_app.config.serve_options import ServeOptions
from serve_app.config.settings import Settings
from serve_app.config.validation import validate_complete
from serve_app.core.errors import LoadError
from serve_app.core.model_id import ModelId, candidates
from serve_app.repository import lfs
from serve_app.repository.ensembles import plan_ensembles
from serve_app.repository.given_paths import sort_paths
from serve_app.repository.scan import Found, Repositories
from serve_app.repository.source import OPTIONS_FILE, ModelSource, read_model, settle_config
from serve_app.repository.support import missing_runtimes
from serve_app.scheduling.padding import Padding
from serve_app.storage.folder import LocalFolder

Outcome = ModelSource | LoadError
_LARGEST_BATCH = 2**31 - 1


def check(paths: list[str], settings: Settings) -> Iterator[tuple[str, Outcome]]:
    """Each model under a title. The repositories and folders are taken as those of one server."""
    given, found, loose = sort_paths(paths, settings), Found(), set()
    yield from given.faults.items()
    for path in given.configs:
        yield path, _checked(_read_lone(path, settings), weights=False)
    for folder in given.models:
        id = ModelId(folder.name, os.path.dirname(folder.location))
        loose.add(id)
        try:
            found[id] = read_model(folder, settings, id.namespace)
        except LoadError as error:
            found[id] = error
    repositories = Repositories(settings, given.roots.values())
    found |= repositories.read(repositories.homes)
    found = {id: _checked(outcome, weights=True) for id, outcome in found.items()}
    for id, outcome in (found | _faults_of_ensembles(found, loose)).items():
        yield id.name if id in loose else str(id), outcome


def _read_lone(path: str, settings: Settings) -> Outcome:
    try:
        file = ConfigFile.of(path, Path(path).read_bytes())
        config = file.parse()
        config.name = config.name or "model"
        folder = LocalFolder(os.path.dirname(path))
        source = ModelSource(ModelId(config.name), folder, file, config, ServeOptions())
        if not (config.backend or config.platform):
            choose_backend(config, set())
        if not (config.backend or config.platform):
            source.warnings.append("the model's file will decide the backend; this assumes Python")
        choose_backend(config, {"model.py"})
        settle_config(source, settings)
    except ConfigError as error:
        return file.locate(error)
    except (LoadError, OSError) as error:
        return LoadError(str(error))
    return source


def _checked(source: Outcome, weights: bool) -> Outcome:
    if isinstance(source, LoadError) or source.is_ensemble:
        return source
    for command in missing_runtimes(source.config):
        source.warnings.append(f"its runtime is not installed here: {command}")
    try:
        _validate(source)
        for version in source.versions if weights else ():
            _check_file(source, version)
        if weights:
            _check_data_files(source)
    except ConfigError as error:
        return source.file.locate(error)
    except (LoadError, OSError) as error:
        return LoadError(str(error))
    return source


def _validate(source: ModelSource) -> None:
    """A fault counts only if no completion by the backend could mend it."""
    config, options = source.config, source.options
    try:
        validate_complete(config)
    except ConfigError:
        if not BACKENDS[runs_on(config)].completes_config:
            raise
        completed = copy.deepcopy(config)
        completed.max_batch_size = config.max_batch_size or _LARGEST_BATCH
        for entry in (*completed.input, *completed.output):
            entry.data_type = entry.data_type or data_type_for("FP32")
            entry.dims[:] = list(entry.dims) or [-1]
        validate_complete(completed)
    if (options.padding or options.trim) and _is_whole(config) and config.max_batch_size:
        try:
            Padding(config, options, on_cpu=False)
        except LoadError as error:
            raise LoadError(f"{source.folder.path(OPTIONS_FILE)}: {error}") from None


def _check_file(source: ModelSource, version: int) -> None:
    config = copy.deepcopy(source.config)
    source.folder.adapt(config, version)
    folder, relative = source.folder, f"{version}/{config.default_model_filename}"
    if source.custom_backend:
        folder, relative = source.custom_backend.place(folder, version)
    within, _, name = relative.rpartition("/")
    if name != "." and not {name, name + "/"} & folder.children(within):
        raise LoadError(f"the model's file {folder.path(relative)} does not exist")
    # With what lies in it, ONNX's external data, and OpenVINO's weights.
    parts = (relative.removesuffix("."), relative.removesuffix(".xml") + ".bin")
    for path, cause in lfs.pointers(folder, version).items():
        if path.startswith(parts):
            raise LoadError(cause)
        if cause not in source.warnings:
            source.warnings.append(cause)
    if runs_on(config) == "python":
        try:
            with warnings.catch_warnings(action="ignore"):
                ast.parse(folder.read(relative))
        except (SyntaxError, ValueError) as error:
            line, what = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            raise LoadError(f"{folder.path(relative)}:{line}: {what}") from None


def _check_data_files(source: ModelSource) -> None:
    config, folder = source.config, source.folder
    samples = (each for sample in config.model_warmup for each in sample.inputs.values())
    states = (each for state in config.sequence_batching.state for each in state.initial_state)
    files = [("warmup", each.input_data_file) for each in samples if each.input_data_file]
    files += [("initial_state", each.data_file) for each in states if each.data_file]
    for within, name in files:
        relative = os.path.join(within, name)
        try:
            folder.read(relative)
        except OSError as error:
            cause = f"{folder.path(relative)} cannot be read: {error.strerror or error}"
            raise ConfigError(cause, f'"{name}"') from None


def _is_whole(config: ModelConfig) -> bool:
    typed = all(entry.data_type and entry.dims for entry in (*config.input, *config.output))
    return bool(config.input and config.output and typed)


def _faults_of_ensembles(found: Found, loose: set[ModelId]) -> dict[ModelId, LoadError]:
    sources = {id: each for id, each in found.items() if isinstance(each, ModelSource)}

    def unknowable(id: ModelId, seen: frozenset[ModelId]) -> str:
        """A step, at any depth, of which too little is known."""
        for step in sources[id].config.ensemble_scheduling.step:
            meant = candidates(step.model_name, id.namespace, found)
            if not meant and id in loose:
                return str(step.model_name)
            for other in (sources.keys() & meant) - seen:
                if not _is_whole(sources[other].config):
                    return other.name
                if deeper := unknowable(other, seen | {other}):
                    return deeper
        return ""

    ensembles = []
    for id, source in sources.items():
        if step := unknowable(id, frozenset()):
            source.warnings.append(
                f"its steps are not checked, for want of the tensors of {step!r}"
            )
        elif source.is_ensemble:
            ensembles.append(source)
    models: dict[ModelId, dict[int, ModelConfig] | str] = dict.fromkeys(found, "it has an error")
    models |= {id: dict.fromkeys(each.versions, each.config) for id, each in sources.items()}
    plans = plan_ensembles(ensembles, models)
    return {id: plan for id, plan in plans.items() if isinstance(plan, LoadError)}

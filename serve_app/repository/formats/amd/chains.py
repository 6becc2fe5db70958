"""A chain, several models in one folder, as an ensemble over models named CHAIN.STAGE."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass

from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.errors import LoadError
from serve_app.repository.formats.amd import finding
from serve_app.repository.formats.amd.parsing import Stage, parse
from serve_app.storage.folder import AliasFolder, Folder, ListedFolder
from serve_app.storage.roots import LocalRoot, Root

_CLOCK_TICK_S = 2
"""On the coarsest file system, two changes this close can leave a folder the same time."""


@dataclass(frozen=True)
class StageFolder(AliasFolder):
    """The chain's folder, under the name of one of its stages."""

    stage: str

    def find_stage(self, stages: list[Stage]) -> Stage:
        for stage in stages:
            if stage.name == self.stage:
                return stage
        raise ConfigError(f"the chain no longer has a model {self.stage!r}")


class _WithStages:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.location = root.location
        self._stages: dict[str, StageFolder] = {}

    def names(self) -> list[str]:
        names = self._root.names()
        for name in names:
            with contextlib.suppress(LoadError, OSError):  # The chain's own load reports it.
                if not _may_be_chain(f"{self.location}/{name}"):
                    continue
                stages = _stages(self._root.folder(name))
                self._stages |= {each.name: each for each in stages if each.name not in names}
        return [*names, *self._stages]

    def folder(self, name: str) -> Folder:
        return self._stages.get(name) or self._root.folder(name)


def with_stages(root: Root) -> Root:
    """Add chains' stages to a local repository. In a store, the search would slow every load."""
    return _WithStages(root) if isinstance(root, LocalRoot) else root


def _may_be_chain(path: str) -> bool:
    """Every load asks this of every folder, so one that has not changed is not listed again."""
    changed_at = os.stat(path).st_ctime
    return changed_at > time.time() - _CLOCK_TICK_S or _has_toml_or_namesake(path, changed_at)


@functools.lru_cache(maxsize=100_000)
def _has_toml_or_namesake(path: str, changed_at: float) -> bool:
    namesake = os.path.basename(path)
    return any(name.endswith(".toml") or name == namesake for name in os.listdir(path))


def _stages(folder: Folder) -> list[StageFolder]:
    children = folder.children()
    if not any(name.endswith(".toml") or name == f"{folder.name}/" for name in children):
        return []
    if (found := finding.find(folder, children, folder.default_config(children))) is None:
        return []
    chain, file = found
    names = [stage.name for stage in parse(file)[0] if "/" not in stage.name]
    stages = [StageFolder(f"{folder.location}.{name}", chain, name) for name in names]
    return stages if len(stages) > 1 else []


def ensemble(folder: Folder, stages: list[Stage], configs: list[ModelConfig]) -> ModelConfig:
    """A chain as an ensemble: the client feeds the first stage, and gets what the last gives."""
    _check(folder, stages)
    result = ModelConfig(name=stages[0].name, input=configs[0].input, output=configs[-1].output)
    result.version_policy.CopyFrom(configs[0].version_policy)
    for entry in (*result.input, *result.output):
        entry.ClearField("reshape")
    by_id: dict[str, str] = {}
    offered = [entry.name for entry in result.input]
    for stage, config in zip(stages, configs, strict=True):
        name = f"{folder.name}.{stage.name}"
        step = result.ensemble_scheduling.step.add(model_name=name, model_version=-1)
        for index, (tensor, entry) in enumerate(zip(stage.inputs, config.input, strict=True)):
            # AMD's server hands tensors on in order, so ids that match nothing are in use.
            if tensor.id not in by_id and index >= len(offered):
                cause = f"nothing feeds input {tensor.name!r} of {stage.name!r}"
                raise ConfigError(cause, f'"{stage.name}"', f'"{tensor.name}"')
            step.input_map[entry.name] = by_id.get(tensor.id) or offered[index]
        prefix = "" if stage is stages[-1] else f"{stage.name}/"
        offered = [prefix + entry.name for entry in config.output]
        outputs = zip(stage.outputs, config.output, offered, strict=True)
        for tensor, entry, ensemble_tensor in outputs:
            step.output_map[entry.name] = ensemble_tensor
            if tensor.id:
                by_id[tensor.id] = ensemble_tensor
    return result


def _check(folder: Folder, stages: list[Stage]) -> None:
    if isinstance(folder, finding.NestedFolder):
        folder = folder.outer
    if isinstance(folder, ListedFolder):
        raise ConfigError("a chain loads only from a repository on disk", "models")
    names = [stage.name for stage in stages]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"the chain has two models named {name!r}", f'"{name}"', f'"{name}"')
        if "/" in name:
            raise ConfigError(f"{name!r} cannot be a model's name", f'"{name}"')

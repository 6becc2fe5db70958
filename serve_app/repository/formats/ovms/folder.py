"""An OVMS model's `base_path`, a folder or a single file, presented as a model's folder."""

import contextlib
import importlib.util
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from serve_app.config.image_inputs import PARAMETER as DECODE_IMAGES
from serve_app.config.model_config import CONFIG_FILE, ConfigFile, ModelConfig
from serve_app.core.errors import LoadError
from serve_app.repository.formats.ovms.entry import Entry, Mapping, parse
from serve_app.storage.folder import (
    AliasFolder,
    Folder,
    ListedFolder,
    LocalFolder,
    Stamp,
    versions_among,
)

MAPPING_FILE = "mapping_config.json"
SAVED_MODEL = "saved_model.pb"
SUFFIXES = (".xml", ".onnx", ".pdmodel", ".pb", ".tflite")  # In the order that OVMS looks.


@dataclass(frozen=True)
class OvmsFolder(AliasFolder):
    """A model that `config.json` lists. Its location is that file's path, then the model's name."""

    lists_no_tensors = True

    entry: Entry
    notes: tuple[str, ...]
    """Warnings about the config file."""

    def stamps(self) -> dict[str, Stamp]:
        return self.base.stamps() | {CONFIG_FILE: Stamp(0, self.entry.model_dump_json())}

    def translate(self) -> tuple[ConfigFile, ModelConfig, list[str]]:
        """What stands in for `config.pbtxt`: its place for messages, the config, and warnings."""
        place = f"{self.location.rpartition('/')[0]}: model {self.name!r}"
        base = self.base.location
        try:
            children = self.children()
        except OSError as error:
            cause = error.strerror or error
            raise LoadError(f"{place}: base_path {base} cannot be read: {cause}") from None
        versions = versions_among(children)
        if not versions and "graph.pbtxt" in children:
            raise LoadError(f"{place} is a MediaPipe graph, which Manta does not serve")
        if not versions:
            raise LoadError(f"{base} has no version: put the model's files in a folder named 1")
        specific = self.entry.model_version_policy.specific
        if specific is not None and not set(specific.versions) & set(versions):
            cause = f"selects none of the versions present, {versions}"
            raise LoadError(f"{place}: model_version_policy {cause}")
        config = self.entry.to_config()
        config.backend = "openvino"
        warnings = [*self.notes, *self.entry.warnings()]
        with contextlib.suppress(LoadError):  # A version's error counts only when it loads.
            if self._could_fall_back(max(versions)):
                if needs := self._needing_openvino(max(versions)):
                    warnings.append(f"this ONNX model needs OpenVINO for its {', '.join(needs)}")
                else:
                    config.backend = "onnxruntime"
        return (ConfigFile(place, ""), config, [f"{place}: {warning}" for warning in warnings])

    def adapt(self, config: ModelConfig, version: int, copy: Path | None = None) -> None:
        if copy is not None:
            replace(self, base=LocalFolder(str(copy))).adapt(config, version)
            return
        file = self._model_file(version)
        falls_back = self._could_fall_back(version) and not self._needing_openvino(version)
        config.backend = "onnxruntime" if falls_back else "openvino"
        config.platform = "onnxruntime_onnx" if falls_back else ""
        config.default_model_filename = "." if file == SAVED_MODEL else file
        mapping = self._mapping(version)
        for key, names in (("INPUT_NAMES", mapping.inputs), ("OUTPUT_NAMES", mapping.outputs)):
            if names:
                config.parameters[key].string_value = json.dumps(names)
        # OVMS never batches, so its clients see every dimension and meet no limit.
        config.parameters["default-max-batch-size"].string_value = "0"
        config.parameters[DECODE_IMAGES].string_value = "YES"

    def _model_file(self, version: int) -> str:
        # A leading dot marks a copy in progress, or what macOS adds to an archive.
        names = sorted(name for name in self.children(str(version)) if not name.startswith("."))
        if SAVED_MODEL in names:  # Beside it lie other .pb files, which are no models.
            names = [name for name in names if name == SAVED_MODEL or name[-3:] != ".pb"]
        for suffix in SUFFIXES:
            if found := [name for name in names if name.endswith(suffix)]:
                return found[0]
        raise LoadError(f"{self.path(str(version))} has no file ending in {', '.join(SUFFIXES)}")

    def _mapping(self, version: int) -> Mapping:
        if MAPPING_FILE not in self.children(str(version)):
            return Mapping()
        relative = f"{version}/{MAPPING_FILE}"
        return parse(Mapping, self.read(relative), self.path(relative))

    def _could_fall_back(self, version: int) -> bool:
        lacks_openvino = importlib.util.find_spec("openvino") is None
        return lacks_openvino and self._model_file(version).endswith(".onnx")

    def _needing_openvino(self, version: int) -> list[str]:
        mapping = self._mapping(version)
        needs = self.entry.needing_openvino()
        return [*needs, MAPPING_FILE] if mapping.inputs or mapping.outputs else needs


@dataclass(frozen=True)
class SingleFileFolder(ListedFolder):
    """A `base_path` that is a model's file, presented as a folder that holds it as version 1."""

    def path(self, relative: str) -> str:
        return os.path.join(os.path.dirname(self.location), relative.partition("/")[2])

    def read(self, relative: str) -> bytes:
        return Path(self.path(relative)).read_bytes()

    def on_disk(self) -> Folder:
        return self

    def download(self, relative: str, target: Path) -> None:
        shutil.copyfile(self.path(relative), target)


def open_file(location: str) -> SingleFileFolder:
    """A model's file as a folder, with its weights and mapping but no other model beside it."""
    file = Path(location)
    if file.suffix == ".pdiparams":
        file = file.with_suffix(".pdmodel")
    if file.suffix not in SUFFIXES:
        raise LoadError(f"it is neither a folder nor a file ending in {', '.join(SUFFIXES)}")
    if file.name == SAVED_MODEL:
        stamps = LocalFolder(str(file.parent)).stamps()
        stamps = {k: v for k, v in stamps.items() if k == file.name or not k.endswith(SUFFIXES)}
    else:
        stamps = {}
        for path in file.parent.iterdir():
            is_weights = path.name.startswith(f"{file.stem}.") and not path.name.endswith(SUFFIXES)
            if (is_weights or path.name in (file.name, MAPPING_FILE)) and path.is_file():
                stamps[path.name] = Stamp.of(path.stat())
    return SingleFileFolder(location, {f"1/{name}": stamp for name, stamp in stamps.items()})

"""A `base_path`, under its model's name."""

import contextlib
import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from serve_app.config.image_inputs import PARAMETER as DECODE_IMAGES
from serve_app.config.model_config import CONFIG_FILE, ModelConfig
from serve_app.core.errors import LoadError
from serve_app.repository.formats.ovms import translation
from serve_app.repository.formats.ovms.entry import Entry, Mapping
from serve_app.repository.formats.ovms.reading import parse
from serve_app.storage.folder import VERSION, Folder, Stamp

MAPPING_FILE = "mapping_config.json"
SAVED_MODEL = "saved_model.pb"
SUFFIXES = (".xml", ".onnx", ".pdmodel", ".pb", ".tflite")  # In the order that server looks.


class Description(NamedTuple):
    """What stands in for `config.pbtxt`."""

    place: str
    """Where that is written, for messages."""
    config: ModelConfig
    warnings: list[str]


@dataclass(frozen=True)
class OvmsFolder(Folder):
    """Its location is the config file's path, and then the model's name."""

    lists_no_tensors = True

    base: Folder
    entry: Entry
    notes: tuple[str, ...]
    """Warnings about the config file."""

    def path(self, relative: str) -> str:
        return self.base.path(relative)

    def children(self, relative: str = "") -> set[str]:
        return self.base.children(relative)

    def stamps(self) -> dict[str, Stamp]:
        return self.base.stamps() | {CONFIG_FILE: Stamp(0, self.entry.model_dump_json())}

    def read(self, relative: str) -> bytes:
        return self.base.read(relative)

    def localize(self, cache: Path, version: int) -> Path:
        return self.base.localize(cache, version)

    def description(self) -> Description:
        place, base = f"{self.location.rpartition('/')[0]}: model {self.name!r}", self.base.location
        try:
            children = self.children()
        except OSError as error:
            cause = error.strerror or error
            raise LoadError(f"{place}: base_path {base} cannot be read: {cause}") from None
        versions = [int(child[:-1]) for child in children if VERSION.fullmatch(child)]
        if not versions and "graph.pbtxt" in children:
            raise LoadError(f"{place} is a MediaPipe graph, which Manta does not serve")
        if not versions:
            raise LoadError(f"{base} has no version: put the model's files in a folder named 1")
        specific = self.entry.model_version_policy.specific
        if specific is not None and not set(specific.versions) & set(versions):
            cause = f"selects none of the versions present, {sorted(versions)}"
            raise LoadError(f"{place}: model_version_policy {cause}")
        config = translation.to_config(self.entry)
        config.backend = "openvino"
        warnings = [*self.notes, *translation.warnings(self.entry)]
        with contextlib.suppress(LoadError):  # It counts only if that version is to load.
            if self._could_fall_back(max(versions)):
                if needs := self._needing_openvino(max(versions)):
                    warnings.append(f"this ONNX model needs OpenVINO for its {', '.join(needs)}")
                else:
                    config.backend = "onnxruntime"
        return Description(place, config, [f"{place}: {warning}" for warning in warnings])

    def adapt(self, config: ModelConfig, version: int) -> None:
        file = self._model_file(version)
        falls_back = self._could_fall_back(version) and not self._needing_openvino(version)
        config.backend = "onnxruntime" if falls_back else "openvino"
        config.platform = "onnxruntime_onnx" if falls_back else ""
        config.default_model_filename = "." if file == SAVED_MODEL else file
        mapping = self._mapping(version)
        for key, names in (("INPUT_NAMES", mapping.inputs), ("OUTPUT_NAMES", mapping.outputs)):
            if names:
                config.parameters[key].string_value = json.dumps(names)
        # That server never batches, so its clients see every dimension and meet no limit.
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
        renames = bool(mapping.inputs or mapping.outputs)
        return translation.needing_openvino(self.entry) + [MAPPING_FILE] * renames

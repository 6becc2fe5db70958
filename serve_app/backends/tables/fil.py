"""Triton's FIL backend: XGBoost, LightGBM and Treelite models, run by Treelite on the CPU."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import treelite

from serve_app.backends.base import Context
from serve_app.backends.graph import GraphTensor, tensor_error
from serve_app.backends.tables.base import TableBackend
from serve_app.config.model_config import TREE_FILES, ConfigError, ModelConfig
from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.core.tensors import Array

INPUT, OUTPUT, SHAP_OUTPUT = "input__0", "output__0", "treeshap_output"
_TREE_WALKS_FOR_THREADS = 100_000
"""Below this many rows times trees, waking more threads costs more than it gains."""


class FilBackend(TableBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._type = _model_type(context)
        try:
            self._model = _open(context, self._type)
        except treelite.TreeliteError as error:
            cause = str(error).partition("Stack trace")[0].strip()
            raise LoadError(
                f"Treelite cannot load {context.file} as {self._type}: {cause}"
            ) from None
        header = self._model.get_header_accessor()
        self._width = int(header.get_field("num_class").max() * header.get_field("num_target")[0])
        self._trees: int = self._model.num_tree
        # `output_class` is the name that FIL had for it before release 25.09.
        is_classifier = context.switch("output_class", context.switch("is_classifier", False))
        gives_probabilities = context.switch("predict_proba", False)
        self._gives_class = is_classifier and not gives_probabilities
        self._threshold = context.fraction("threshold", 0.5)
        self._threads = -1 if context.text("cpu_nthread") == "-1" else None
        self._threads = self._threads or context.number("cpu_nthread", 0) or -1
        _check_training_notes(context, self._type)

    def complete_config(self) -> None:
        takes = GraphTensor("FP32", (self._model.num_feature,))
        gives = GraphTensor("FP32", (1 if self._gives_class else self._width,))
        self.declare({INPUT: takes}, {OUTPUT: gives})

    def prepare(self, config: ModelConfig) -> None:
        super().prepare(config)
        if [entry.name for entry in config.input] != [INPUT]:
            raise ConfigError(f"a FIL model has one input, named {INPUT!r}", "input")
        features = self._model.num_feature
        if 0 < config.input[0].dims[-1] < features:
            cause = f"has {config.input[0].dims[-1]} features, but the model needs {features}"
            raise tensor_error("input", INPUT, cause)
        if unknown := self.outputs.keys() - {OUTPUT, SHAP_OUTPUT}:
            raise tensor_error("output", min(unknown), f"is neither {OUTPUT} nor {SHAP_OUTPUT}")
        if OUTPUT in self.outputs:
            self._check_width(self.outputs[OUTPUT].model_shape)
        if SHAP_OUTPUT in self.outputs:
            self._explain = _explainer(self.context, self._type)

    def _check_width(self, shape: tuple[int, ...]) -> None:
        wanted = shape[-1] if len(shape) > 1 else 1
        self._gives_both_classes = wanted == 2 and self._width == 1 and not self._gives_class
        gives = 1 if self._gives_class else self._width
        if wanted not in (-1, gives) and not self._gives_both_classes:
            hint = "is_classifier without predict_proba gives the class alone"
            cause = f"has dims [{wanted}], but the model gives {gives} for each row; {hint}"
            raise tensor_error("output", OUTPUT, cause)

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        rows = np.atleast_2d(inputs[INPUT])
        features = self._model.num_feature
        if rows.shape[1] < features:
            raise ValueError(f"a row has {rows.shape[1]} features, but the model needs {features}")
        rows = rows[:, :features]
        results = (self._predict(rows) if x == OUTPUT else self._explain(rows) for x in names)
        return list(map(self._shaped, names, results))

    def _shaped(self, name: str, values: Array) -> Array:
        shape = self.outputs[name].model_shape
        fixed = shape[1:] if -1 not in shape[1:] else (-1,)
        return self.as_output(name, values.reshape(len(values), *fixed))

    def _predict(self, rows: Array) -> Array:
        threads = self._threads if len(rows) * self._trees > _TREE_WALKS_FOR_THREADS else 1
        scores: Array = treelite.gtil.predict(self._model, rows, nthread=threads)
        scores = scores.reshape(len(rows), -1)
        if self._gives_class:
            return scores.argmax(axis=1) if self._width > 1 else scores > self._threshold
        return np.hstack([1 - scores, scores]) if self._gives_both_classes else scores


def _model_type(context: Context) -> str:
    given = context.text("model_type")
    if given is not None:
        if given not in TREE_FILES:
            cause = f"parameter model_type is {given!r}, which is none of {', '.join(TREE_FILES)}"
            raise ConfigError(cause, '"model_type"')
        return given
    with context.file.open("rb") as file:
        if file.read(4) == b"tree":  # LightGBM's first line.
            return "lightgbm"
    suffix = context.file.suffix.lower()
    types = (kind for kind, files in TREE_FILES.items() if suffix and files[-1].endswith(suffix))
    return next(types, "xgboost")


def _open(context: Context, model_type: str) -> Any:
    file = str(context.file)
    if model_type == "lightgbm":
        return treelite.frontend.load_lightgbm_model(file)
    if model_type == "treelite_checkpoint":
        return treelite.Model.deserialize(file)
    # Since version 2.1, XGBoost writes UBJSON under any name but *.json.
    with context.file.open("rb") as opened:
        is_legacy = model_type == "xgboost" and opened.read(1) != b"{"
    if is_legacy:
        return treelite.frontend.load_xgboost_model_legacy_binary(file)
    choice = {"xgboost_json": "json", "xgboost_ubj": "ubjson"}.get(model_type, "inspect")
    lenient = context.switch("xgboost_allow_unknown_field", False)
    return treelite.frontend.load_xgboost_model(
        file, format_choice=choice, allow_unknown_field=lenient
    )


def _check_training_notes(context: Context, model_type: str) -> None:
    """Warn of what the file records and Treelite ignores."""
    data, name = context.file.read_bytes(), context.config.name
    if model_type.startswith("xgboost") and b"best_iteration" in data:
        cause = "stopped early, but all its trees are used, as by Booster.predict and in FIL"
        logger.warning("%s %s; to use the best, save booster[: best_iteration + 1]", name, cause)
    if model_type != "lightgbm":
        return
    if b"pandas_categorical:[[" in data:
        cause = "was trained on pandas's categories, so clients must send their codes: 0, 1, …"
        logger.warning("%s %s", name, cause)
    if b"[zero_as_missing: 1]" in data:
        cause = "Treelite gives wrong answers for a model with zero_as_missing"
        raise LoadError(f"{cause}; save its estimator as model.joblib")


def _explainer(context: Context, model_type: str) -> Callable[[Array], Array]:
    """Shapley values. Treelite has none, so they come from the model's own library."""
    if model_type == "treelite_checkpoint":
        raise tensor_error("output", SHAP_OUTPUT, "needs an XGBoost or LightGBM file")
    package = model_type.partition("_")[0]
    try:
        library = importlib.import_module(package)
    except ModuleNotFoundError:
        raise tensor_error("output", SHAP_OUTPUT, f"needs: pip install {package}") from None
    if package == "lightgbm":
        booster = library.Booster(model_file=context.file)
        return lambda rows: booster.predict(rows, pred_contrib=True)
    booster = library.Booster(model_file=bytearray(context.file.read_bytes()))
    return lambda rows: booster.predict(
        library.DMatrix(rows), pred_contribs=True, validate_features=False
    )

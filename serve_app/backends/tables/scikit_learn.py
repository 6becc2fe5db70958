"""Runs a scikit-learn estimator from a joblib, pickle or skops file."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import joblib
import numpy as np

from serve_app.backends.base import Context
from serve_app.backends.graph import tensor_error
from serve_app.backends.tables import estimators
from serve_app.backends.tables.base import TableBackend, data_frame, unpickling
from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.errors import LoadError, describe
from serve_app.core.tensors import Array


class ScikitLearnBackend(TableBackend):
    def __init__(self, context: Context, estimator: Any = None) -> None:
        super().__init__(context)
        self._estimator = _open(context) if estimator is None else estimator
        if not any(hasattr(self._estimator, name) for name in ("predict", "transform")):
            kind = type(self._estimator).__name__
            raise LoadError(
                f"{context.file} holds a {kind}, which can neither predict nor transform"
            )
        if cause := estimators.why_unusable(self._estimator):
            raise LoadError(f"{context.file} holds {cause}")
        self._columns = estimators.columns_of(self._estimator)
        self._imputed = estimators.imputed_text_columns(self._estimator)
        self._categories = estimators.pandas_categories(self._estimator)
        self._takes_documents = estimators.takes_documents(self._estimator)

    def complete_config(self) -> None:
        self.declare(estimators.inputs_of(self._estimator), estimators.outputs_of(self._estimator))

    def prepare(self, config: ModelConfig) -> None:
        super().prepare(config)
        methods = [name for name in estimators.METHODS if hasattr(self._estimator, name)]
        if unknown := self.outputs.keys() - methods:
            raise tensor_error("output", min(unknown), f"is none of the model's methods, {methods}")
        names = [entry.name for entry in config.input]
        used = set(estimators.inputs_of(self._estimator))
        self._takes_columns = bool(self._columns) and used <= set(names) <= set(self._columns)
        if not self._takes_columns and len(names) != 1:
            each = f", or one for each of the columns {self._columns}" if self._columns else ""
            raise ConfigError(f"the config must list one input{each}", "input")

    def run(self, inputs: dict[str, Array], names: list[str]) -> list[Array]:
        table = self._table(inputs)
        return [self.as_output(name, getattr(self._estimator, name)(table)) for name in names]

    def _table(self, inputs: dict[str, Array]) -> Any:
        if self._takes_columns:
            for name in self._imputed & inputs.keys():  # No tensor of strings holds a null.
                inputs = inputs | {name: np.where(inputs[name] == "", np.nan, inputs[name])}
            return data_frame(inputs, self._columns).astype(self._categories)
        (matrix,) = inputs.values()
        if self._columns:
            return data_frame(dict(zip(self._columns, matrix.T, strict=True)), self._columns)
        return matrix.reshape(-1) if self._takes_documents else matrix


@contextlib.contextmanager
def _modules_beside(context: Context) -> Iterator[None]:
    """A pickle may name a module of the user's own."""
    sys.path.append(folder := str(context.file.parent))
    try:
        yield
    finally:
        sys.path.remove(folder)


def _open(context: Context) -> Any:
    try:
        with unpickling, _modules_beside(context):
            is_skops = context.file.suffix.lower() == ".skops"
            return _open_skops(context) if is_skops else joblib.load(context.file)
    except LoadError:
        raise
    except ModuleNotFoundError as error:
        cause = f"{context.file} needs the module {error.name!r}"
        raise LoadError(f"{cause}: install it, or put it beside the file") from None
    except Exception as error:  # Unpickling can raise anything.
        raise LoadError(f"{context.file} cannot be loaded: {describe(error)}") from None


def _open_skops(context: Context) -> Any:
    """Besides the types that skops trusts, scikit-learn's own classes may be built."""
    import skops.io

    types = skops.io.get_untrusted_types(file=context.file)
    foreign = [name for name in types if not _is_of_scikit_learn(name)]
    if foreign and not context.options.trust_remote_code:
        cause = f"{context.file} would run {', '.join(foreign)}"
        raise LoadError(f"{cause}; if you trust it, set `trust_remote_code: true` in serve.yaml")
    return skops.io.load(context.file, trusted=types)


def _is_of_scikit_learn(name: str) -> bool:
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
    return name == "numpy.dtype" or (name.startswith("sklearn.") and is_class)

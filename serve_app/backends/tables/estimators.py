"""What a fitted scikit-learn estimator takes and gives, as it tells by its attributes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils.validation import check_is_fitted

from serve_app.backends.graph import GraphTensor
from serve_app.backends.tables.base import Tensors, datatype_for
from serve_app.core.errors import LoadError

MATRIX = "input"
"""The one input of an estimator that was fitted without the names of columns."""
METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function", "transform")


def columns_of(estimator: Any) -> list[str]:
    return list(map(str, getattr(estimator, "feature_names_in_", ())))


def takes_documents(estimator: Any) -> bool:
    """Whether it starts with a text vectorizer, which takes a flat list of strings."""
    if isinstance(union := _first_step(estimator), FeatureUnion):
        return any(takes_documents(each) for _, each in union.transformer_list)
    return hasattr(_first_step(estimator), "build_analyzer")


def inputs_of(estimator: Any) -> Tensors:
    if columns := columns_of(estimator):
        found = dict(reversed(list(_datatypes(estimator, columns))))
        for name, dtype in pandas_categories(estimator).items():
            found[name] = _datatype_of_values(dtype.categories)
        dropped = _dropped(_first_step(estimator), columns)
        used = (name for name in columns if name not in dropped)
        return {name: GraphTensor(found.get(name, "FP64"), (1,)) for name in used}
    if takes_documents(estimator):
        return {MATRIX: GraphTensor("BYTES", (1,))}
    width = getattr(estimator, "n_features_in_", -1)
    found = dict(_datatypes(estimator, list(map(str, range(width)))))
    centres = getattr(_first_step(estimator), "cluster_centers_", np.empty(0))
    numbers = datatype_for(centres.dtype)  # KMeans takes only what it was fitted on.
    return {MATRIX: GraphTensor("BYTES" if "BYTES" in found.values() else numbers, (width,))}


def outputs_of(estimator: Any) -> Tensors:
    classes = getattr(estimator, "classes_", None)
    if not hasattr(estimator, "predict"):
        return {"transform": GraphTensor("FP64", (-1,))}
    if classes is None:
        # What is neither classifier nor regressor gives the numbers of clusters, or marks outliers.
        is_number = not hasattr(estimator, "__sklearn_tags__") or is_regressor(estimator)
        if not is_number:
            return {"predict": GraphTensor("INT64", (1,))}
        return {"predict": GraphTensor("FP64", (_targets(estimator),))}
    if isinstance(classes, list):  # It has several targets.
        return {"predict": GraphTensor(_datatype_of_values(classes[0]), (len(classes),))}
    outputs = {"predict": GraphTensor(_datatype_of_values(classes), (1,))}
    if hasattr(estimator, "predict_proba"):
        outputs["predict_proba"] = GraphTensor("FP64", (len(classes),))
    return outputs


def why_unusable(estimator: Any) -> str:
    if type(estimator).__module__ == "xgboost.core":
        return "XGBoost's Booster, which is no estimator; write it with save_model('model.ubj')"
    try:
        if isinstance(estimator, BaseEstimator) and type(estimator).__module__.startswith(
            "sklearn"
        ):
            check_is_fitted(estimator)
    except NotFittedError:
        return f"a {type(estimator).__name__} that was never fitted"
    return ""


def pandas_categories(estimator: Any) -> dict[str, Any]:
    """The dtype of each column that LightGBM or XGBoost got as pandas's `category`."""
    import pandas

    first, columns = _first_step(estimator), columns_of(estimator)
    found: dict[str, Any] = {}
    if values := getattr(getattr(first, "booster_", None), "pandas_categorical", None):
        places = first.booster_.params.get("categorical_column", ())
        found = dict(zip((columns[place] for place in places), values, strict=False))
    elif hasattr(first, "get_booster") and "c" in (first.get_booster().feature_types or ()):
        known = first.get_booster().get_categories(export_to_arrow=True).to_arrow()
        for name, each in known:
            if (
                each is not None
                and each.type == "string"
                and not bytes(each.buffers()[-1]).isascii()
            ):
                cause = f"XGBoost garbles the categories of {name!r}, since they are not ASCII"
                raise LoadError(f"{cause}; encode them in a pipeline")
        found = {name: each.to_pylist() for name, each in known if each is not None}
    return {name: pandas.CategoricalDtype(values) for name, values in found.items()}


def _wrapped(estimator: Any) -> list[Any]:
    """The fitted estimators to which a search, a calibration or a vote passes its input."""
    for name in ("best_estimator_", "regressor_", "_preprocessor"):
        if (inner := getattr(estimator, name, None)) is not None:
            return [inner]
    if hasattr(estimator, "calibrated_classifiers_"):
        return [estimator.calibrated_classifiers_[0].estimator]
    if type(estimator).__name__.startswith(("Voting", "Stacking", "MultiOutput", "OneVs")):
        return list(estimator.estimators_)
    return [estimator.estimator] if type(estimator).__name__ == "FrozenEstimator" else []


def _first_step(estimator: Any) -> Any:
    if len(inner := _wrapped(estimator)) == 1:
        return _first_step(inner[0])
    return _first_step(estimator.steps[0][1]) if isinstance(estimator, Pipeline) else estimator


def _dropped(first_step: Any, columns: list[str]) -> set[str]:
    if not isinstance(first_step, ColumnTransformer) or not columns_of(first_step):
        return set()
    used = (chosen for _, each, chosen in first_step.transformers_ if each != "drop")
    return set(columns).difference(*(_selected(chosen, columns) for chosen in used))


def _steps(estimator: Any, columns: list[str]) -> Iterator[tuple[Any, list[str]]]:
    """The innermost steps that see the table's own columns, each with those that it sees."""
    if inner := _wrapped(estimator):
        for each in inner:
            yield from _steps(each, columns)
    elif isinstance(estimator, Pipeline):
        for _, step in estimator.steps:
            yield from _steps(step, columns_of(step) or columns)
            if isinstance(step, ColumnTransformer) or hasattr(step, "categories_"):
                return  # Later steps see other columns.
    elif isinstance(estimator, FeatureUnion):
        for _, each in estimator.transformer_list:
            yield from _steps(each, columns)
    elif isinstance(estimator, ColumnTransformer):
        for _, each, chosen in estimator.transformers_:
            yield from _steps(each, _selected(chosen, columns))
    else:
        yield estimator, columns


def _datatypes(estimator: Any, columns: list[str]) -> Iterator[tuple[str, str]]:
    """The datatype of each column that some step shows to hold text, whole numbers or booleans."""
    for step, seen in _steps(estimator, columns):
        if takes_documents(step):
            yield from ((name, "BYTES") for name in seen)
        # An encoder keeps the categories of each column, and an imputer a value for each.
        known = getattr(step, "categories_", None)
        if known is None and _imputes_text(step):
            known = [[value] for value in step.statistics_]
        if known is not None and len(known) == len(seen):
            yield from zip(seen, map(_datatype_of_values, known), strict=True)


def _imputes_text(step: Any) -> bool:
    return bool(getattr(step, "statistics_", np.empty(0)).dtype.hasobject)


def imputed_text_columns(estimator: Any) -> set[str]:
    steps = _steps(estimator, columns_of(estimator))
    return {name for step, seen in steps if _imputes_text(step) for name in seen}


def _targets(estimator: Any) -> int:
    """How many values a regressor predicts for a row."""
    if type(estimator).__name__.startswith(("MultiOutput", "RegressorChain")):
        return len(estimator.estimators_)
    if inner := _wrapped(estimator):
        return _targets(inner[0])
    if isinstance(estimator, Pipeline):
        return _targets(estimator.steps[-1][1])
    # A linear model has a row of coefficients for each. The others keep what they were fitted on.
    for name, axis in (
        ("intercept_", 0),
        ("coef_", -2),
        ("_y", 1),
        ("y_train_", 1),
        ("dual_coef_", 1),
    ):
        shape = np.shape(getattr(estimator, name, 0))
        if len(shape) == (1 if name == "intercept_" else 2):
            return int(shape[axis])
    return int(getattr(estimator, "n_outputs_", 1))


def _selected(chosen: Any, columns: list[str]) -> list[str]:
    """The columns that one of a ColumnTransformer's selectors picks."""
    import pandas

    table = pandas.DataFrame(columns=columns)
    ends = [chosen.start, chosen.stop] if isinstance(chosen, slice) else None
    chosen = chosen if ends else list(np.atleast_1d(chosen))
    by_name = any(isinstance(each, str) for each in ends or chosen)
    return list((table.loc if by_name else table.iloc)[:, chosen].columns)


def _datatype_of_values(values: Any) -> str:
    present = [each for each in np.asarray(values).tolist() if each is not None]
    if any(isinstance(each, str | bytes) for each in present):
        return "BYTES"
    return datatype_for(np.asarray(present).dtype)

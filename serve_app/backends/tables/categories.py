"""Which features XGBoost and LightGBM got as pandas's `category`, and with which categories."""

import re
from typing import Any

import numpy as np

from serve_app.backends.tables.columns import Column
from serve_app.core.errors import LoadError

PARAMETER = "category_columns"
"""The config's parameter that names those features, where LightGBM's record leaves a doubt."""


class UnknownColumnsError(LoadError):
    """A LightGBM model has categories that several of its features could have had."""


def of_xgboost(booster: Any) -> dict[int, Column]:
    """By the feature's position."""
    if "c" not in (booster.feature_types or ()) or not hasattr(booster, "get_categories"):
        return {}
    if booster.get_categories().empty():  # It was given the codes.
        return {}
    found = {}
    features = booster.get_categories(export_to_arrow=True).to_arrow()
    for position, (name, values) in enumerate(features):
        if values is None:
            continue
        if values.type == "string" and not bytes(values.buffers()[-1]).isascii():
            cause = f"XGBoost garbles the categories of {name!r}, since they are not ASCII"
            raise LoadError(f"{cause}; encode them in a pipeline")
        # XGBoost means to refuse a new category, but often takes it for the next in the alphabet.
        known = values.to_numpy(zero_copy_only=False)
        found[position] = Column.of_categories(known, refuses_new=True)
    return found


def of_lightgbm(booster: Any, named: str | None) -> dict[int, Column]:
    """By the feature's position. `named` is the value of PARAMETER, if the config has it."""
    lists = booster.pandas_categorical or []
    if not lists:
        return {}
    positions = _find(booster, lists) if named is None else _read(booster, lists, named)
    arrays = (np.array(each, object if _is_text(each) else None) for each in lists)
    return dict(zip(positions, map(Column.of_categories, arrays), strict=True))


def _read(booster: Any, lists: list[list[Any]], named: str) -> list[int]:
    features = booster.feature_name()
    names = {name.strip().replace(" ", "_") for name in named.split(",")}
    if len(names) != len(lists) or not names <= set(features):
        cause = f"parameter {PARAMETER} must name {len(lists)} of the features {features[:50]}"
        raise LoadError(f"{cause}, with commas between them")
    return sorted(map(features.index, names))


def _find(booster: Any, lists: list[list[Any]]) -> list[int]:
    """LightGBM keeps the lists of categories in the order of their columns, but without names.

    It does keep which features it split as categories, which leaves out the ordered ones, and the
    range of each feature. This finds the one placing of the lists that agrees best with those.
    """
    text = booster.model_to_string(num_iteration=1)
    ranges = _line(text, "feature_infos=").split()
    unordered = set(map(int, re.findall(r"\d+", _line(text, r"\[categorical_feature:"))))
    # For each number of lists placed: the best score, and up to two placings that have it.
    best: dict[int, tuple[int, list[list[int]]]] = {0: (0, [[]])}
    for position, seen in enumerate(ranges):
        for count in sorted(best.keys() - {len(lists)}, reverse=True):
            fit = _fit(lists[count], seen, position in unordered)
            if fit is None:
                continue
            score, placings = best[count][0] + fit, [[*x, position] for x in best[count][1]]
            rival_score, rivals = best.get(count + 1, (-1, []))
            if score >= rival_score:
                best[count + 1] = (
                    score,
                    (placings + rivals if score == rival_score else placings)[:2],
                )
    _, placings = best.get(len(lists), (0, []))
    if len(placings) != 1:
        cause = f"LightGBM did not record which {len(lists)} of its features were pandas's category"
        raise UnknownColumnsError(f"{cause}; name them in the config's parameter {PARAMETER}")
    return placings[0]


def _line(text: str, start: str) -> str:
    found = re.search(f"^{start}(.*)", text, re.MULTILINE)
    return found[1] if found else ""


def _fit(categories: list[Any], seen: str, is_unordered: bool) -> int | None:
    """How strongly a feature's range says that it held these categories' codes. None if it did not.

    Text in the wrong place is refused as a wrong datatype, so a likely place is enough for it.
    Numbers there would be misread, so any two possible places are a tie.
    """
    numbers = [] if seen == "none" else [float(each) for each in seen.strip("[]").split(":")]
    codes = [each for each in numbers if not (is_unordered and each == -1)]
    if not all(each.is_integer() and 0 <= each < len(categories) for each in codes):
        return None
    if is_unordered:
        return 3
    if not (_is_text(categories) and codes):
        return 0
    return 2 if codes == [0, len(categories) - 1] else 1


def _is_text(categories: list[Any]) -> bool:
    return any(isinstance(each, str) for each in categories)

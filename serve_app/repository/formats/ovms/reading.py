"""Reading OVMS's JSON files into pydantic models, with errors that name the file."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from serve_app.config.strict import explain
from serve_app.core.errors import LoadError

T = TypeVar("T", bound=BaseModel)


def parse(form: type[T], data: bytes, path: str) -> T:
    try:
        value = json.loads(data)  # Given bytes, it knows a BOM, and UTF-16.
    except json.JSONDecodeError as error:
        raise LoadError(f"{path}:{error.lineno}:{error.colno}: invalid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path}: this is not JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path}: this is not a JSON object")
    return convert(form, value, path)


def convert(form: type[T], value: Any, place: str) -> T:
    try:
        return form.model_validate(value)
    except ValidationError as error:
        # A setting that names no tensor has the empty name, which leaves a stray dot.
        raise LoadError(f"{place}: {explain(error).replace('.: ', ': ')}") from None
    except RecursionError:
        raise LoadError(f"{place}: a value is nested too deeply") from None

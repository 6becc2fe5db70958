"""The base of everything that users write in YAML or as flags: typos are errors, with a hint."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from serve_app.core.errors import LoadError, quote

T = TypeVar("T", bound=BaseModel)


class StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name in values:
            if name not in cls.model_fields:
                hint = suggest(str(name), cls.model_fields)
                raise ValueError(f"unknown setting {quote(name)}{hint}")
        # A YAML key whose value or entries are commented out reads as null.
        return {name: value for name, value in values.items() if value is not None}


def suggest(word: str, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:200].lower(), spellings, n=1)
    return f"; did you mean {spellings[close[0]]!r}?" if close else ""


def problems(error: ValidationError) -> list[tuple[str, str]]:
    """Each wrong setting's dotted name, and what is wrong with it."""
    found = []
    for problem in error.errors():
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] not in ("value_error", "missing"):
            cause += f", not {quote(problem['input'])}"
        found.append((".".join(map(str, problem["loc"])), cause))
    return found


def explain(error: ValidationError) -> str:
    return "; ".join(f"{name}: {cause}" if name else cause for name, cause in problems(error))


class _Constructor(yaml.constructor.SafeConstructor):
    """It refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except yaml.YAMLError:
            raise
        except Exception:  # PyYAML converts a value unchecked, so a bad date may raise anything.
            problem = f"this is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)  # This raises PyYAML's own error.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Loader(_Constructor, yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it does not indent, but PyYAML skips only spaces."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            mark, may_indent = self.get_mark(), self.allow_simple_key and not self.flow_level
            while self.peek() in " \t":
                self.forward()
            if may_indent and self.peek() not in "#\r\n\0":
                problem = "a tab cannot indent YAML: use spaces"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
            super().scan_to_next_token()


class _BulkLoader(_Constructor, yaml.CSafeLoader):
    """It is several times as fast, but its errors say less."""


def load_yaml(text: str | bytes, source: str, is_bulk: bool = False) -> Any:
    try:
        return yaml.load(text, _BulkLoader if is_bulk else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LoadError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise LoadError(f"{source}: {error}") from None


def parse_yaml(form: type[T], text: str | bytes, source: str) -> T:
    try:
        return form.model_validate(load_yaml(text, source) or {})
    except ValidationError as error:
        raise LoadError(f"{source}: {explain(error)}") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise LoadError(f"{source}: {error}") from None

"""Parsing the settings that restrict APIs and that forward headers."""

import enum
import os
import re
from typing import Any, NamedTuple

from serve_app.core.errors import LoadError

_RULE = re.compile(r"([^:]+):([\w!#$%&'*+.^`|~-]+)=(.+)", re.ASCII)
_VARIABLE = re.compile(r"\$\{(\w+)\}", re.ASCII)
_CASE_MATTERS = "(?-i)"  # Python's `re` lacks this switch.


class Category(enum.StrEnum):
    HEALTH = "health"
    METADATA = "metadata"
    INFERENCE = "inference"
    SHARED_MEMORY = "shared-memory"
    MODEL_CONFIG = "model-config"
    MODEL_REPOSITORY = "model-repository"
    STATISTICS = "statistics"
    TRACE = "trace"
    LOGGING = "logging"


class Rule(NamedTuple):
    key: str
    secret: str

    def resolved(self) -> str:
        """The secret, with ${NAME} read from the environment. Raises LoadError if it is unset."""
        if (found := _VARIABLE.fullmatch(self.secret)) is None:
            return self.secret
        if secret := os.environ.get(found[1], "").strip():
            return secret
        cause = f"which holds the secret of {self.key!r}, is not set"
        raise LoadError(f"the variable {found[1]}, {cause}")

    def __repr__(self) -> str:
        return f"Rule({self.key!r})"


def read_rules(texts: list[Any]) -> dict[Category, Rule]:
    """Parse rules of restriction. Errors quote nothing, since any part might be the secret."""
    rules: dict[Category, Rule] = {}
    for number, text in enumerate(texts, 1):
        found = _RULE.fullmatch(text) if isinstance(text, str) else None
        if found is None:
            raise ValueError(f"rule {number} is not of the form CATEGORY[,CATEGORY]:HEADER=SECRET")
        names, key, secret = found.groups()
        if secret != secret.strip() or not secret.isprintable():
            raise ValueError(f"rule {number} has a secret that no header can carry")
        for name in names.split(","):
            if name not in list(Category):
                known = ", ".join(Category)
                raise ValueError(f"rule {number} has an unknown category; there are {known}")
            if Category(name) in rules:
                raise ValueError(f"the category {name} is restricted twice")
            rules[Category(name)] = Rule(key, secret)
    return rules


def checked_rules(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    read_rules(texts)
    return texts


def read_pattern(text: str) -> re.Pattern[str]:
    """Compile a header pattern. It ignores case unless it starts with RE2's `(?-i)`."""
    if "[:" in text and ":]" in text:  # Python would take it for something else.
        raise ValueError("classes such as [:alpha:] are not supported; list the characters")
    flags = re.NOFLAG if text.startswith(_CASE_MATTERS) else re.IGNORECASE
    try:
        return re.compile(text.removeprefix(_CASE_MATTERS), flags)
    except (re.error, OverflowError, RecursionError) as error:
        cause = str(error).encode(errors="backslashreplace").decode()  # Pydantic needs UTF-8.
        raise ValueError(f"this is not a regular expression: {cause}") from None


def checked_pattern(text: str) -> str:
    read_pattern(text)
    return text

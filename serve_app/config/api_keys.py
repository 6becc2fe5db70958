"""The file of API keys. No message quotes from it, since any part might be a secret."""

import fnmatch
import hashlib
import re
from pathlib import Path
from typing import Any

import pydantic
from pydantic import Field, PositiveFloat

from serve_app.config.access_rules import Rule
from serve_app.config.strict import StrictModel, load_yaml
from serve_app.core.errors import LoadError

MAX_BYTES = 2**20
_HASH = re.compile(r"sha-?256:(.*)", re.IGNORECASE)


class ApiKey(StrictModel):
    name: str = Field(pattern=r"^[^\x00-\x1f]{1,100}$", coerce_numbers_to_str=True)
    key: str = Field(repr=False)
    models: list[str] = Field(default_factory=lambda: ["*"])
    requests_per_second: PositiveFloat | None = None
    admin: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        if isinstance(values, dict):
            if values.keys() - cls.model_fields.keys():
                raise ValueError(f"it has a field that is none of {', '.join(cls.model_fields)}")
            if "models" in values and values["models"] is None:  # Its entries are commented out.
                raise ValueError("models is empty: write [] for none, or leave it out for all")
            if isinstance(values.get("models"), str):
                if "," in values["models"]:
                    raise ValueError("models is a list: write [a, b]")
                return values | {"models": [values["models"]]}
        return values

    def allows(self, model: str) -> bool:
        return any(fnmatch.fnmatchcase(model, pattern) for pattern in self.models)

    def digest(self) -> bytes:
        """The SHA-256 of the secret. Raises LoadError or ValueError."""
        secret = Rule(self.name, self.key.strip()).resolved()
        if found := _HASH.fullmatch(secret):
            if not re.fullmatch(r"[0-9a-fA-F]{64}", found[1]):
                raise ValueError("a hash is sha256: and 64 hexadecimal digits")
            return bytes.fromhex(found[1])
        is_written_out = secret == self.key.strip()
        means_a_variable = is_written_out and (secret.startswith("$") or "${" in secret)
        if means_a_variable or not re.fullmatch(r"[!-~]+", secret):
            raise ValueError("a key is printable ASCII with no space, or a whole ${VARIABLE}")
        return hashlib.sha256(secret.encode()).digest()


def read_api_keys(file: Path) -> dict[bytes, ApiKey]:
    """The keys, by their digests. Raises LoadError."""
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise LoadError(f"the API keys in {file} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise LoadError(f"{file} is larger than {MAX_BYTES} bytes")
    try:
        entries = load_yaml(data, str(file))
    except LoadError as error:
        line = re.match(rf"{re.escape(str(file))}(:\d+)", str(error))
        hint = 'it is not valid YAML: look for a tab, a repeated field, or no quotes around "*"'
        raise LoadError(f"{file}{line[1] if line else ''}: {hint}") from None
    if not isinstance(entries, list):
        raise LoadError(f"{file} must be a list of entries with a name and a key; [] admits nobody")
    keys: dict[bytes, ApiKey] = {}
    for number, entry in enumerate(entries, 1):
        try:
            key = ApiKey.model_validate(entry)
            if keys.setdefault(key.digest(), key) is not key:
                raise ValueError("an earlier entry has the same key")
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            cause = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            raise LoadError(f"{file}: entry {number}: {cause}") from None
        except (LoadError, ValueError) as error:
            raise LoadError(f"{file}: entry {number}: {error}") from None
    return keys

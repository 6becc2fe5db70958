"""Triton's checksum agent, the one repository agent that it ships."""

import hashlib
from pathlib import Path

from serve_app.config.model_config import ConfigError, ModelConfig
from serve_app.core.errors import LoadError
from serve_app.storage.folder import of_other_version, stays_inside

_FIELD = "model_repository_agents"


def expected_sums(config: ModelConfig) -> dict[str, str]:
    """The MD5 sum that each file must have. Raises ConfigError for any other agent."""
    sums = {}
    for agent in config.model_repository_agents.agents:
        if agent.name != "checksum":  # To skip it could be to skip a check, or a decryption.
            cause = f"of the {_FIELD}, Manta runs only 'checksum', and not {agent.name!r}"
            raise ConfigError(cause, _FIELD, f'"{agent.name}"')
        for key, value in agent.parameters.items():
            algorithm, _, file = key.partition(":")
            if algorithm.upper() != "MD5" or not stays_inside(file):
                cause = f"a checksum's key is MD5: and a path in the model's folder, not {key!r}"
                raise ConfigError(cause, _FIELD, f'"{key}"')
            sums[Path(file).as_posix()] = value.strip().lower()
    return sums


def verify(config: ModelConfig, directory: Path, version: int) -> None:
    for relative, expected in expected_sums(config).items():
        if not of_other_version(relative, version):
            with (directory / relative).open("rb") as file:
                found = hashlib.file_digest(file, "md5").hexdigest()
            if found != expected:
                raise LoadError(f"the MD5 sum of {file.name} is {found}, not {expected}")

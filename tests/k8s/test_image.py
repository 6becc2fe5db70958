"""What can be checked of the Dockerfile without building it."""

import json
import re
import tomllib

from tests.support.repository import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
COPIED = {
    source
    for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.M)
    for source in line.split()[:-1]
    if not source.startswith("--")
}


def test_the_context_holds_what_is_copied():
    rules = (ROOT / ".dockerignore").read_text().split()
    assert {rule[1:] for rule in rules if rule.startswith("!")} == COPIED
    assert all((ROOT / source).exists() for source in COPIED)


def test_every_package_is_copied():
    patterns = PROJECT["tool"]["setuptools"]["packages"]["find"]["include"]
    assert {pattern.rstrip("*") for pattern in patterns} <= COPIED


def test_the_gpu_images_extras_exist():
    (extras,) = re.findall(r"--build-arg EXTRAS=(\S+)", DOCKERFILE)
    assert set(extras.split(",")) <= PROJECT["project"]["optional-dependencies"].keys()


def test_the_command_binds_every_interface():
    (command,) = re.findall(r"^CMD (.*)", DOCKERFILE, re.M)
    assert {"--http-address=0.0.0.0", "--grpc-address=0.0.0.0"} <= set(json.loads(command))

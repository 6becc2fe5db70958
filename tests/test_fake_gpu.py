import os
import subprocess
import sys

import pytest

from tests.support.gpu import fake_driver
from tests.support.repository import ROOT


@pytest.mark.parametrize("with_ray", [False, pytest.param(True, marks=pytest.mark.ray)])
def test_the_gpu_tests_pass_on_a_fake_driver(tmp_path, with_ray):
    """In a process of their own, since a process that has loaded the fake keeps it."""
    ours = {name: it for name, it in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "tests/gpu", f"--basetemp={tmp_path}/tests"]
    command += ["-m", "ray" if with_ray else "not ray", "-p", "no:cacheprovider"]
    environment = ours | fake_driver(tmp_path)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr

"""What the Dockerfile's steps install, and whether that can do what is asked of the image."""

import importlib.metadata
import sys

import pytest

from serve_app.cli.flags import read_flags
from serve_app.cli.main import parse
from tests.support.image import Image
from tests.support.manifests import needs_kustomize, ray_service, serve_config
from tests.support.repository import ROOT

pytestmark = pytest.mark.slow

INFER = """
import sys, numpy, serve_app
with serve_app.Server(sys.argv[1], force_cpu=True) as server:
    result = server.infer("digits", {"pixels": numpy.zeros((1, 64), numpy.float32)})
print(serve_app.__file__, result["probabilities"].size)
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def settings(image):
    """Those that the image's command gives."""
    settings, warnings = read_flags(parse(image.command[1:]))
    assert not warnings
    return settings


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("package", ["serve_app", "deployments", "triton_python_backend_utils"])
def test_every_file_of_a_package_is_installed(image, package):
    assert files_in(image.site / package) == files_in(ROOT / package)


def test_the_installed_server_runs_the_model_that_the_command_names(image, settings):
    (models,) = map(image.path, settings.model_repository)
    checked = image.run(image.site / "bin" / image.command[0], "check", models)
    assert checked.endswith("1 model, 0 errors, 0 warnings\n")
    file, scores = image.run(sys.executable, "-c", INFER, models).split()
    assert file.startswith(str(image.site)) and scores == "10"


def test_the_command_can_be_reached_from_outside_the_container(settings):
    assert settings.http_address == settings.grpc_address == "0.0.0.0"


def test_the_package_has_the_extras_of_the_gpu_image(image):
    *_, installed = importlib.metadata.distributions(path=[str(image.site)])
    assert {"cuda", "torch"} <= set(installed.metadata.get_all("Provides-Extra"))


@needs_kustomize
@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_manifests_agree_with_the_image(image, overlay):
    cluster = ray_service(overlay)["spec"]["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        assert [container["image"] for container in pod["containers"]] == [f"manta:{overlay}"]
        assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == image.user
    (application,) = serve_config(overlay)["applications"]
    assert (image.path(application["args"]["model_repository"]) / "digits").is_dir()
    # The image and the tests' environment are installed from the same pins.
    assert cluster["rayVersion"] == importlib.metadata.version("ray")

"""Wheels and packed environments for tests, made with no network and no build tool."""

import io
import tarfile
import zipfile

from serve_app.repository.environments.spec import SITE_PACKAGES

NAMED = {"serve.yaml": "requirements: requirements.txt"}


def installed(name, version, needs=(), code="", module=None):
    info = f"{name}-{version}.dist-info"
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    return {
        f"{module or name}/__init__.py": f"__version__ = {version!r}\n{code}",
        f"{info}/METADATA": about + "".join(f"Requires-Dist: {need}\n" for need in needs),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


def wheel(name, version, **more):
    """As a model's files."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, text in installed(name, version, **more).items():
            archive.writestr(path, text)
    return {f"wheels/{name}-{version}-py3-none-any.whl": data.getvalue()}


def packed(files, under=SITE_PACKAGES, links=()):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for path, target in dict(links).items():
            member = tarfile.TarInfo(path)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        for path, text in files.items():
            member = tarfile.TarInfo(f"{under}/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def env_path(value="$$TRITON_MODEL_DIRECTORY/env.tar.gz"):
    return f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{value}" }} }}\n'

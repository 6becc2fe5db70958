"""A real S3 server on loopback: MinIO, which conda-forge has as minio-server."""

import contextlib
import http.client
import os
import shutil
import subprocess
import tempfile
import uuid
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType
from urllib.parse import quote

import pytest
from obstore import sign
from obstore.store import S3Store

from tests.support.client import free_port, until

KEY_ID = "manta-test"
SECRET = "not-a-real-secret"


class S3Server:
    """Use it in a `with`. It skips the test if MinIO is not installed.

    with S3Server() as s3:
        url = s3.upload(repo.path)    # For a process that has s3.environment.
    """

    environment = MappingProxyType(
        {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
    )

    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def __enter__(self):
        if not (minio := shutil.which("minio")):
            pytest.skip("minio is not on PATH; conda-forge has it as minio-server")
        self._folder = Path(tempfile.mkdtemp(prefix="minio"))
        self._start(minio)
        return self

    @contextlib.contextmanager
    def down(self):
        self._process.kill()
        self._process.wait()
        yield
        self._start(self._process.args[0])

    def _start(self, minio):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        with (self._folder / "output").open("w") as log:
            self._process = subprocess.Popen(
                [minio, "server", "--quiet", "--address", self.address, self._folder / "data"],
                env=environment,
                stdout=log,
                stderr=log,
            )
        try:
            until(lambda: self._process.poll() is not None or self._ready())
            assert self._process.poll() is None, (self._folder / "output").read_text()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def bucket(self):
        """The URL of a new, empty one."""
        name = f"b{uuid.uuid4().hex[:12]}"
        self._put_signed(name, "")
        return f"s3://{self.address}/{name}"

    def upload(self, folder, url=None):
        """Copies a folder, to a new bucket unless `url` is given, and deletes nothing."""
        url = url or f"{self.bucket()}/models"
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
            elif not any(path.iterdir()):
                self.put(f"{url}/{path.relative_to(folder)}/")
        return url

    def put(self, url, content=b""):
        """A URL that ends in / makes a folder's marker."""
        bucket, key = self._split(url)
        if key.endswith("/"):
            self._put_signed(bucket, key)
        else:
            self._store(bucket).put(key, content)

    def delete(self, url):
        """An object, or all that are under a prefix."""
        bucket, key = self._split(url)
        store = self._store(bucket)
        store.delete([key, *(item["path"] for item in store.list(key).collect())])

    def _split(self, url):
        return url.removeprefix(f"s3://{self.address}/").split("/", 1)

    def _store(self, bucket):
        keys = {"access_key_id": KEY_ID, "secret_access_key": SECRET, "expires_at": None}
        return S3Store(
            bucket,
            aws_endpoint_url_s3=f"http://{self.address}",
            region="us-east-1",
            credential_provider=lambda: keys | {"token": None},
            client_options={"allow_http": True},
        )

    def _put_signed(self, bucket, key):
        """obstore puts no key that is empty or ends in /, but it takes any text for a bucket."""
        store = self._store(f"{bucket}/{quote(key)}".removesuffix("/"))
        url = sign(store, "PUT", "", timedelta(minutes=5))
        assert self._status("PUT", url.removeprefix(f"http://{self.address}")) == 200

    def _ready(self):
        with contextlib.suppress(OSError):
            return self._status("GET", "/minio/health/cluster") == 200
        return False

    def _status(self, method, target):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=30)) as connection:
            connection.request(method, target)
            return connection.getresponse().status

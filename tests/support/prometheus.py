"""A real Prometheus, on loopback."""

import json
import shutil
import subprocess
from urllib.parse import urlencode

import pytest

from tests.support.client import Client, free_port, until

JOB = "manta"

needs_prometheus = pytest.mark.skipif(
    not shutil.which("prometheus"), reason="needs prometheus on PATH"
)


class Prometheus:
    """Scrapes `targets`, each HOST:PORT, as the PodMonitor would. Use it in a `with`.

    Its first scrape comes some five seconds after its start: see `wait_for_scrapes`.
    """

    def __init__(self, folder, targets, interval_ms=1000):
        self._targets, self._client = list(targets), Client(free_port(), None)
        job = {
            "job_name": JOB,
            "honor_labels": True,
            "scrape_interval": f"{interval_ms}ms",  # This is also how long a scrape may take.
            "static_configs": [{"targets": self._targets}],
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.yaml").write_text(json.dumps({"scrape_configs": [job]}))
        address = f"--web.listen-address=127.0.0.1:{self._client.http_port}"
        self._log = folder / "log"
        with self._log.open("w") as log:
            command = ["prometheus", "--config.file=config.yaml", address]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        assert self._process.poll() is None, self._log.read_text()
        return self._client.is_ready("/-/ready")

    def query(self, expression):
        """The labels and the value of each series, now."""
        until(self._is_ready)
        status, body = self._client.call("/api/v1/query?" + urlencode({"query": expression}))
        assert status == 200 and not body.get("warnings"), (expression, body)
        return [(each["metric"], float(each["value"][1])) for each in body["data"]["result"]]

    def by(self, label, expression):
        return {labels[label]: value for labels, value in self.query(expression)}

    def wait_for_scrapes(self):
        """Until every target has answered a scrape that began after this call."""
        ((_, now),) = self.query("vector(time())")
        until(lambda: len(self.query(f"timestamp(up) > {now} and up == 1")) == len(self._targets))

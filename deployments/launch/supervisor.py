"""Runs the driver, and through it Ray, in a session of their own.

A terminal or a service manager signals a whole process group. If that reached Ray, the replicas
would die under the requests in flight. So only this process is signalled, and it tells the driver
by closing its standard input, which also happens if this process is killed.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil

from deployments.ray_compat import FOR_A_LOCAL_CLUSTER, FOR_THE_DRIVER
from serve_app.config.settings import Settings

_DRIVER = "import deployments.serve_without_pandas, deployments.launch.driver as it; it.main()"


def supervise(
    settings: Settings, ray_address: str | None, stop_signals: list[signal.Signals]
) -> int:
    """Run the driver until it ends. Gives the exit status."""
    defaults = FOR_THE_DRIVER | ({} if ray_address else FOR_A_LOCAL_CLUSTER)
    driver = subprocess.Popen(
        # Not with -m, which would put this folder on every replica's import path.
        [sys.executable, "-P", "-c", _DRIVER],
        stdin=subprocess.PIPE,
        env=defaults | dict(os.environ),
        start_new_session=True,
    )
    driver_input = driver.stdin
    assert driver_input is not None

    def stop(number: int, frame: object) -> None:
        if not driver_input.closed:
            driver_input.close()
        elif number == signal.SIGINT:  # The second Ctrl-C does not wait.
            driver.kill()

    given = settings.model_dump(mode="json", exclude_unset=True)
    driver_input.write(json.dumps([given, ray_address]).encode() + b"\n")
    driver_input.flush()
    for number in stop_signals:
        signal.signal(number, stop)
    status = driver.wait()
    _end_session(driver.pid)
    return status if status >= 0 else 1


def _end_session(session: int) -> None:
    """Kill what is left of the session, since Ray's helpers outlive its shutdown."""
    left = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                process.kill()
                left.append(process)
    psutil.wait_procs(left, timeout=2)

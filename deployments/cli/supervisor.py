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

from serve_app.config.settings import Settings

_RAY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # Ray would fold lines that differ only in their numbers.
    "RAY_FLUSH_DRIVER_LOGS": "1",
}
_LOCAL_RAY_DEFAULTS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: bind to loopback, on any system.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process would starve the server.
    # Or a second's worth of large tensors lingers in the store, and new ones take cold pages.
    "RAY_free_objects_batch_size": "1",
    # Ray starts some workers early. With this they do their importing while they wait.
    "RAY_preload_python_modules": "deployments.manager.deployment,deployments.replica.deployment",
}


def supervise(settings: Settings, ray_address: str | None) -> int:
    """Gives the exit status."""
    defaults = _RAY_DEFAULTS | ({} if ray_address else _LOCAL_RAY_DEFAULTS)
    driver = subprocess.Popen(
        # Not with -m, which would put this folder on every replica's import path.
        [sys.executable, "-P", "-c", "from deployments.cli.driver import main; main()"],
        stdin=subprocess.PIPE,
        env=defaults | dict(os.environ),
        start_new_session=True,
    )
    orders = driver.stdin
    assert orders is not None

    def stop(number: int, frame: object) -> None:
        if not orders.closed:
            orders.close()
        elif number == signal.SIGINT:  # The second Ctrl-C does not wait.
            driver.kill()

    given = settings.model_dump(mode="json", exclude_unset=True)
    orders.write(json.dumps([given, ray_address]).encode() + b"\n")
    orders.flush()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, stop)
    status = driver.wait()
    _end_session(driver.pid)
    return status if status >= 0 else 1


def _end_session(session: int) -> None:
    """Ray's helpers outlive its shutdown by some seconds."""
    left = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                process.kill()
                left.append(process)
    psutil.wait_procs(left, timeout=2)

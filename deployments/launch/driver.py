"""The Ray driver of `manta serve`: it deploys the application, reports, waits and removes it."""

import io
import json
import logging
import os
import shutil
import socket
import sys
import threading
from pathlib import Path
from typing import Any, TextIO

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.application import application
from deployments.discovery.control_protocol import StartUpProgress
from deployments.manager.applications import name_prefix
from deployments.ray_compat import begin_deploying, deploy_failure, session_folder, split_forwarded
from serve_app.config.live_settings import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.frontends.ports import addresses

_CONNECT_TIMEOUT_S = 10
_WATCH_PERIOD_S, _OWN_RAY_WATCH_PERIOD_S = 5, 60
"""A look at Serve's status takes a tenth of a second of CPU. Others seldom know of our own Ray."""


def main() -> None:
    given, ray_address = json.loads(sys.stdin.readline())
    settings = Settings.model_validate(given)
    # Servers that share a cluster differ at least in their ports.
    port = settings.http_port if settings.allow_http else settings.grpc_port
    name = "manta" if port == 8000 else f"manta-{port}"
    verbose = settings.log_verbose > 0
    sys.stdout, sys.stderr = (Output(stream, name, verbose) for stream in (sys.stdout, sys.stderr))
    LiveSettings(settings).configure_logging()
    stop = _Stop()
    try:
        session = _connect(ray_address, verbose)
        stop.graceful = ray_address is not None  # What is deployed there must be removed.
        _serve(name, settings, stop, _WATCH_PERIOD_S if ray_address else _OWN_RAY_WATCH_PERIOD_S)
    except LoadError as error:
        sys.exit(f"manta: {error}")
    finally:
        ray.shutdown()
    if session is not None:  # After a failure, the logs stay.
        shutil.rmtree(session, ignore_errors=True)


class Output(io.TextIOBase):
    """Shows the lines that Ray forwards under their model's name, and Ray's own if `verbose`."""

    def __init__(self, stream: TextIO, server: str, verbose: bool) -> None:
        self._stream = stream
        self._server = server
        self._verbose = verbose
        self._partial = threading.local()

    def write(self, text: str) -> int:
        *lines, self._partial.text = (getattr(self._partial, "text", "") + text).split("\n")
        shown = "".join(map(self._shown, lines))
        try:
            self._stream.write(shown)
            self._stream.flush()
        except OSError:  # A closed terminal must not get in the way of stopping.
            pass
        return len(text)

    def _shown(self, line: str) -> str:
        forwarded = split_forwarded(line)
        if forwarded is None:
            return line + "\n"
        app, deployment, text = forwarded
        if app == self._server or app.startswith(name_prefix(self._server)):
            return f"[{deployment}] {text}\n"
        return line + "\n" if self._verbose and not app else ""

    def fileno(self) -> int:
        return self._stream.fileno()


class _Stop(threading.Event):
    """The supervisor's order to stop. Until there is something to lose, it ends the process."""

    def __init__(self) -> None:
        super().__init__()
        self.graceful = False
        threading.Thread(target=self._await_order, daemon=True).start()

    def _await_order(self) -> None:
        os.read(0, 1)  # Returns when the supervisor closes its end.
        if not self.graceful:
            os._exit(0)  # Ray's processes die with this one.
        self.set()


def _connect(ray_address: str | None, verbose: bool) -> Path | None:
    """Start Ray or connect to it. Gives the folder of the one that it started."""
    logger.info("%s", f"Connecting to Ray at {ray_address}" if ray_address else "Starting Ray")
    level = logging.INFO if verbose else logging.CRITICAL
    logging.getLogger("ray.serve").setLevel(level)
    try:
        host, _, port = (ray_address or "").rpartition(":")
        if port.isdigit() and "://" not in host:  # Ray would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
        context = ray.init(ray_address or "local", include_dashboard=False, logging_level=level)
    except Exception as error:
        what = f"connect to Ray at {ray_address}" if ray_address else "start Ray"
        raise LoadError(f"cannot {what}: {error}") from None
    serve.start(proxy_location="Disabled")
    return None if ray_address else session_folder(context)


def _serve(name: str, settings: Settings, stop: _Stop, watch_period_s: float) -> None:
    if name in serve.status().applications:
        raise LoadError(f"this cluster already runs the application {name!r}, on the same port")
    begin_deploying(name, application(settings, quiet=True), wait_for_deployments=True)
    try:
        _report_start_up(name, serve.get_deployment_handle("manager", name), stop)
        stop.graceful = True
        while not stop.is_set() and not _is_running(name):
            stop.wait(0.05)  # Serve has no event for a change of status.
        if stop.is_set():
            logger.info("Stopping")
            return
        logger.info("%s", addresses(settings))
        while not stop.wait(watch_period_s):
            if name not in serve.status().applications:
                raise LoadError(f"the application {name!r} was deleted from the cluster")
        logger.info("Stopping when the requests in flight are done; Ctrl-C again to stop now")
    finally:
        _remove(name)


def _report_start_up(name: str, manager: DeploymentHandle[Any], stop: threading.Event) -> None:
    seen, answer = 0, manager.progress.remote(0)
    while not stop.is_set():
        try:
            progress: StartUpProgress = answer.result(timeout_s=1)
        except TimeoutError:
            _is_running(name)
            continue
        for level, text in progress.lines:
            logger.log(level, "%s", text)
        if progress.fatal:
            raise LoadError(progress.fatal)
        if progress.finished:
            return
        seen += len(progress.lines)
        answer = manager.progress.remote(seen)


def _is_running(name: str) -> bool:
    """Whether the application is running. Raises LoadError if it never will be."""
    status = serve.status().applications[name]
    if failure := deploy_failure(status):
        last_line = failure.splitlines()[-1]
        raise LoadError(last_line.partition("LoadError: ")[2] or last_line)
    return bool(status.status == "RUNNING")


def _remove(name: str) -> None:
    """Delete the application. The ingress drains, and then the manager removes the models."""
    while True:
        try:
            serve.delete(name)
            return
        except TimeoutError:  # Serve waits for a minute; exit_timeout_secs may allow more.
            continue

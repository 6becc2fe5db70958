"""`manta serve --no-ray`: the ports, model control and every model, in this one process."""

import asyncio
import gc
import os
import signal
import sys
import threading
import uuid

import uvloop

from serve_app.config.settings import Settings
from serve_app.control.local_host import LocalHost
from serve_app.control.start_up_report import failure_summary, format_table
from serve_app.core import model_process
from serve_app.core.errors import LoadError
from serve_app.core.garbage import collect_garbage
from serve_app.core.log import logger
from serve_app.core.tasks import spawn
from serve_app.frontends.frontends import Frontends
from serve_app.frontends.ports import addresses
from serve_app.repository.support import ignored_settings

_EXIT_S = 2


class _Host(LocalHost):
    async def stop(self, load_id: str) -> None:
        await super().stop(load_id)
        gc.collect()  # A model's objects form cycles, and here no process ends to free them.


def serve(settings: Settings, stop_signals: list[signal.Signals]) -> int:
    """Serve until one of these signals comes. Gives the exit status."""
    return uvloop.run(_run(settings, stop_signals))


async def _run(settings: Settings, stop_signals: list[signal.Signals]) -> int:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in stop_signals:
        loop.add_signal_handler(number, stop.set)
    model_process.clear_command_line()
    model_process.allow_signal_handlers(reserved=stop_signals)
    spawn(collect_garbage())  # Before any model loads, or it could never be freed.
    host, status = _Host(settings, shares_process=True), 0
    try:
        await _serve(host, stop)
    except LoadError as error:
        print(f"manta: {error}", file=sys.stderr)
        status = 1
    await host.close()
    # Python would wait without end for a thread that a model has left running.
    timer = threading.Timer(_EXIT_S, os._exit, [status])
    timer.daemon = True
    timer.start()
    return status


async def _serve(host: LocalHost, stop: asyncio.Event) -> None:
    frontends = Frontends(host.data_plane)
    starting = asyncio.create_task(_start(host, frontends))
    stopped = asyncio.create_task(stop.wait())
    await asyncio.wait([starting, stopped], return_when=asyncio.FIRST_COMPLETED)
    if starting.cancel():
        logger.info("Stopping")
        return
    await starting
    await stopped
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logger.info("Stopping when the requests in flight are done; Ctrl-C again to stop now")
    await frontends.stop()


async def _start(host: LocalHost, frontends: Frontends) -> None:
    settings = host.data_plane.settings
    for warning in ignored_settings(settings):
        logger.warning("%s", warning)
    logger.info("Models:\n%s", format_table(await host.controller.start_up()))
    if host.routes.failed and settings.exit_on_error:
        raise LoadError(failure_summary(host.routes.failed))
    host.controller.start_polling()
    await frontends.start(owner=uuid.uuid4().hex)
    logger.info("%s", addresses(settings))

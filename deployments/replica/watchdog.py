"""Ends a replica whose model is stuck, since nothing else can stop a thread. Serve replaces it."""

import asyncio
import faulthandler
import os

_STANDARD_ERROR = 2
_ANSWERS_LEAVE_S = 0.3
_MARGIN_S, _PERIOD_S = 3, 0.5


def exit_soon(log_threads: bool) -> None:
    """Exit once the answers that are on their way have left."""
    if log_threads:
        faulthandler.dump_traceback(_STANDARD_ERROR)
    asyncio.get_running_loop().call_later(_ANSWERS_LEAVE_S, os._exit, 1)


async def exit_if_frozen(limit_s: float) -> None:
    """Exit if the loop stops, as when a stuck model holds the GIL. This timer needs no GIL."""
    while True:
        faulthandler.dump_traceback_later(limit_s + _MARGIN_S, file=_STANDARD_ERROR, exit=True)
        await asyncio.sleep(_PERIOD_S)

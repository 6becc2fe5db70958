"""Holding answers back, to make a moment in which no gRPC call is on its way here.

When a gRPC server stops, it cancels the calls that clients sent before they heard of that, and it
has no way to tell them earlier. Clients that are waiting for an answer send nothing.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

_QUIET_S = 0.1
_LONGEST_S = 1
_GOAWAY_TRAVELS_S = 0.05


class Quiescer:
    def __init__(self) -> None:
        self.holding = False
        self._answered = asyncio.Event()
        self._over = asyncio.Event()

    async def hold_answer(self) -> None:
        self._answered.set()
        await self._over.wait()

    @contextlib.asynccontextmanager
    async def quiet(self) -> AsyncIterator[None]:
        """Enter when no call has come for a while or, if they keep coming, just after one."""
        self.holding, deadline = True, time.monotonic() + _LONGEST_S
        try:
            with contextlib.suppress(TimeoutError):
                while time.monotonic() < deadline:
                    self._answered.clear()
                    await asyncio.wait_for(self._answered.wait(), _QUIET_S)
            yield
            await asyncio.sleep(_GOAWAY_TRAVELS_S)
        finally:
            self.holding = False
            self._over.set()

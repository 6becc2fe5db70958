"""Python's garbage collector, set up for a process that serves requests."""

import asyncio
import gc

_PERIOD_S = 5


async def collect_garbage(generation: int) -> None:
    """Collect up to `generation` periodically, from when the process is ready; not older ones."""
    gc.freeze()  # What exists by now stays, so collections need not walk it again.
    gc.set_threshold(20_000)  # Above what the requests in flight hold, which is no garbage.
    while True:
        # A cycle, such as a failed request's traceback, can pin tensors in the object store, while
        # an idle server allocates too little for a collection to come by itself.
        await asyncio.sleep(_PERIOD_S)
        gc.collect(generation)

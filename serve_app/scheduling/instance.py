"""A thread that runs a model, so that the event loop never does."""

import queue
import threading
from collections.abc import Callable


class Instance:
    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.run = self._work.put
        threading.Thread(target=self._serve, name="instance", daemon=True).start()

    def _serve(self) -> None:
        while (work := self._work.get()) is not None:
            work()
            del work  # It holds the last batch's tensors.

    def stop(self) -> None:
        self._work.put(None)

"""Retries with backoff, which carry a call to an object store through a short outage.

obstore's own retries are kept brief, since they also repeat what cannot pass: an untrusted
certificate, or the search for an instance's role on a machine that has none.
"""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from serve_app.config.store_url import StoreUrl
from serve_app.core.errors import is_transient
from serve_app.core.log import logger, printable
from serve_app.storage.store_client import Store, client_for, explained

T = TypeVar("T")

RETRY_FOR_S: float = 35
_FIRST_DELAY_S = 0.2
_LONGEST_DELAY_S = 4

_down_until: dict[StoreUrl, float] = {}
"""The buckets that outlasted a call's retries. Or each of many models would wait in its turn."""


def with_retries(url: StoreUrl, call: Callable[[Store], T]) -> T:
    """Call the URL's store until it succeeds, or fails for good. Raises OSError."""
    bucket = url._replace(key="")
    deadline, delay_s = None, _FIRST_DELAY_S
    while True:
        store = client_for(url)
        try:
            with explained(url):
                result = call(store)
        except OSError as error:
            now = time.monotonic()
            if not is_transient(str(error)) or now < _down_until.get(bucket, 0):
                raise
            if deadline is None:
                deadline = now + RETRY_FOR_S
                what = printable(f"{url.location}: {error}")
                logger.warning("Waiting up to %g s for %s", RETRY_FOR_S, what)
            if now >= deadline:
                _down_until[bucket] = now + RETRY_FOR_S
                raise
            time.sleep(min(random.uniform(delay_s / 2, delay_s), deadline - now))
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)
        else:
            _down_until.pop(bucket, None)
            return result

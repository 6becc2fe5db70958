"""The keys as their file has them now, each with its rate and its counters."""

import asyncio
import functools
import hashlib
import math
import time
from pathlib import Path

from serve_app.config.api_keys import ApiKey, read_api_keys
from serve_app.core.errors import LoadError
from serve_app.core.log import logger
from serve_app.storage.folder import Stamp
from serve_app.telemetry.counts import CustomMetric, Values
from serve_app.telemetry.recorder import Recorder

NO_KEY = "this server needs an API key, in the header Authorization: Bearer KEY"
WRONG_KEY = "the API key is not valid"
_REREAD_PERIOD_S = 0.5


class KeyHolder:
    """One secret. It outlives a change of the file, so that its rate holds across one."""

    def __init__(self, key: ApiKey, store: "KeyStore") -> None:
        self.is_revoked = False
        self._store = store
        self._tokens, self._filled_at = math.inf, 0.0
        self.update(key)

    def update(self, key: ApiKey) -> None:
        self.key = key
        self._rate = key.requests_per_second or 0.0
        self._most_tokens = max(1.0, self._rate)
        self.allows = functools.lru_cache(maxsize=1024)(key.allows)
        self._accepted = self._store.counter(key.name, "accepted")

    def admit(self) -> float:
        """Count a request. Gives 0, or the seconds until the key's rate has room for it.

        A key that has been idle may spend a second's worth at once.
        """
        if rate := self._rate:
            now = time.monotonic()
            tokens = self._tokens + (now - self._filled_at) * rate
            if tokens > self._most_tokens:
                tokens = self._most_tokens
            if tokens < 1:
                self.count("rate_limited")
                return (1 - tokens) / rate
            self._tokens, self._filled_at = tokens - 1, now
        self._accepted["value"] += 1
        return 0

    def count(self, outcome: str) -> None:
        self._store.counter(self.key.name, outcome)["value"] += 1

    @property
    def too_many(self) -> str:
        return f"the API key is limited to {self.key.requests_per_second:g} requests a second"


class KeyStore:
    def __init__(self, file: Path, recorder: Recorder) -> None:
        """Raises LoadError."""
        self._file = file
        self._recorder = recorder
        self._holders: dict[bytes, KeyHolder] = {}
        self._by_header: dict[bytes | None, KeyHolder] = {}
        self._stamp = self._read_stamp()
        self._apply(read_api_keys(file))

    def find(self, authorization: bytes | None) -> KeyHolder | None:
        """A lookup goes by a hash, so its time tells nothing of how much of a secret is right."""
        if (holder := self._by_header.get(authorization)) is not None:
            return holder
        scheme, _, secret = (authorization or b"").partition(b" ")
        holder = self._holders.get(hashlib.sha256(secret.strip()).digest())
        if holder is not None and scheme.lower() == b"bearer":
            if scheme == b"Bearer" and secret == secret.strip():  # So one entry for each key.
                self._by_header[authorization] = holder
            return holder
        self.counter("", "unauthenticated")["value"] += 1
        return None

    def counter(self, name: str, outcome: str) -> Values:
        labels = (("key", name), ("outcome", outcome))
        series = CustomMetric("manta_api_key_requests_total", "counter", "Requests, by key", labels)
        with self._recorder.custom_lock:
            return self._recorder.custom.setdefault(series, {"value": 0})

    async def follow_the_file(self) -> None:
        """A file is read once it has stood still for a period, since half of one may be valid."""
        seen = self._stamp
        while True:
            await asyncio.sleep(_REREAD_PERIOD_S)
            before, seen = seen, await asyncio.to_thread(self._read_stamp)
            if before == seen != self._stamp:
                self._stamp = seen
                try:
                    self._apply(await asyncio.to_thread(read_api_keys, self._file))
                    logger.info("Read %d API keys from %s", len(self._holders), self._file)
                except LoadError as error:
                    logger.error("%s; the earlier keys stay in use", error)

    def _read_stamp(self) -> Stamp | None:
        try:
            return Stamp.of(self._file.stat())
        except OSError:
            return None

    def _apply(self, keys: dict[bytes, ApiKey]) -> None:
        self._by_header.clear()
        for digest in self._holders.keys() - keys.keys():
            self._holders.pop(digest).is_revoked = True
        for digest, key in keys.items():
            if digest in self._holders:
                self._holders[digest].update(key)
            else:
                self._holders[digest] = KeyHolder(key, self)

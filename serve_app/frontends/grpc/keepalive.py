"""The rules for pings and for a connection's age, as gRPC defines them. No clock, no I/O."""

import math
import random
from typing import NamedTuple

from serve_app.config.settings import Settings

_IDLE_PING_INTERVAL_S = 7200
"""The least time between a client's pings while it has no call, unless those are permitted."""
_THROTTLED_PING_INTERVAL_S = 60
_AGE_JITTER = 0.1
_MAX_SETTINGS_A_SECOND = 100
_random = random.Random()  # Models seed the shared one.


class KeepalivePolicy(NamedTuple):
    """The settings in seconds, with gRPC's defaults."""

    ping_after_s: float
    ping_timeout_s: float
    pings_without_calls: bool
    max_pings_without_data: float
    min_client_ping_interval_s: float
    max_ping_strikes: float
    max_age_s: float
    max_age_grace_s: float

    @classmethod
    def of(cls, settings: Settings) -> "KeepalivePolicy":
        interval_ms = settings.grpc_http2_min_recv_ping_interval_without_data
        strikes = settings.grpc_http2_max_ping_strikes
        return cls(
            ping_after_s=(settings.grpc_keepalive_time or 7_200_000) / 1000,
            ping_timeout_s=(settings.grpc_keepalive_timeout or 20_000) / 1000,
            pings_without_calls=bool(settings.grpc_keepalive_permit_without_calls),
            max_pings_without_data=settings.grpc_http2_max_pings_without_data or math.inf,
            min_client_ping_interval_s=300 if interval_ms is None else interval_ms / 1000,
            max_ping_strikes=2 if strikes is None else strikes or math.inf,
            max_age_s=(settings.grpc_max_connection_age or math.inf) / 1000,
            max_age_grace_s=(settings.grpc_max_connection_age_grace or math.inf) / 1000,
        )

    @property
    def shortest_s(self) -> float:
        return min(self.ping_after_s, self.ping_timeout_s, self.max_age_s, self.max_age_grace_s)


class Keepalive:
    """One connection's account of pings, in both directions."""

    def __init__(self, policy: KeepalivePolicy, now: float) -> None:
        self._policy = policy
        # Or clients that connected together would all reconnect together.
        self.retires_at = now + policy.max_age_s * _random.uniform(1 - _AGE_JITTER, 1 + _AGE_JITTER)
        self.closes_at = self.retires_at + policy.max_age_grace_s
        self.data_received = self.data_sent = False
        """The connection sets these, which costs a request less than reading the clock would."""
        self._heard_at = self._settings_since = now
        self._pinged_at: float | None = None
        self._client_pinged_at = -math.inf
        self._pings_without_data = self._strikes = self._settings = 0

    def _forgive_if_data_sent(self) -> None:
        if self.data_sent:
            self.data_sent = False
            self._pings_without_data = self._strikes = 0
            self._client_pinged_at = -math.inf

    def allows_ping(self, now: float, has_calls: bool) -> bool:
        """Count a client's ping. Gives False once too many have come too early."""
        self._forgive_if_data_sent()
        is_permitted = has_calls or self._policy.pings_without_calls
        least_s = self._policy.min_client_ping_interval_s if is_permitted else _IDLE_PING_INTERVAL_S
        if now - self._client_pinged_at < least_s:
            self._strikes += 1
        self._client_pinged_at = now
        return self._strikes <= self._policy.max_ping_strikes

    def allows_settings(self, now: float) -> bool:
        if now - self._settings_since > 1:
            self._settings_since, self._settings = now, 0
        self._settings += 1
        return self._settings <= _MAX_SETTINGS_A_SECOND

    def client_is_gone(self, now: float) -> bool:
        """Whether nothing has come since the server's ping, within its timeout."""
        if self.data_received:
            self.data_received, self._heard_at, self._pinged_at = False, now, None
        return self._pinged_at is not None and now - self._pinged_at >= self._policy.ping_timeout_s

    def should_ping(self, now: float, has_calls: bool) -> bool:
        """If so, the ping counts as sent."""
        self._forgive_if_data_sent()
        policy = self._policy
        after_s = policy.ping_after_s
        if self._pings_without_data >= policy.max_pings_without_data:
            after_s = max(after_s, _THROTTLED_PING_INTERVAL_S)
        is_due = self._pinged_at is None and now - self._heard_at >= after_s
        if not is_due or not (has_calls or policy.pings_without_calls):
            return False
        self._pinged_at = now
        self._pings_without_data += 1
        return True

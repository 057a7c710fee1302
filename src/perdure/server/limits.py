"""How much one request may bring, and how many a caller may make."""

import math
import time
from dataclasses import dataclass, fields

from perdure.errors import ConfigError

MAX_CALLERS = 100_000  # whose rates are remembered


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerLimits:
    """Sizes answer 413, and rates and counts 429."""

    body_mb: float = 2
    """A JSON body, not counting a message's attachments."""
    upload_mb: float = 50
    """An uploaded file, or all the attachments of one message."""
    requests_per_s: float = 100
    """For each user, and for each address that brings no valid token."""
    burst: int = 1200
    """Requests that may come at once, before that rate applies."""
    streams: int = 1000
    """Event streams that one user has open."""
    unread_mb: float = 200
    """Large responses, such as files, that one user has asked for and not yet read."""
    queued_messages: int = 100
    """Messages in one thread that have no answer yet."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, whole = getattr(self, field.name), field.type is int
            if type(value) not in (int, field.type) or not 0 < value < math.inf:
                kind = "whole number" if whole else "number"
                raise ConfigError(f"The limit {field.name} is {value!r}. Give a {kind} above 0.")


class Rates:
    """For each caller, the time by which its requests so far will have been paid for."""

    def __init__(self, limits: ServerLimits) -> None:
        self._cost_s = 1 / limits.requests_per_s
        self._credit_s = (limits.burst - 1) * self._cost_s
        self._paid_at: dict[object, float] = {}

    def wait_s(self, caller: object) -> int:
        """Count a request. Above 0, it is refused, and may come again after so long."""
        now = time.monotonic()
        paid_at = max(now, self._paid_at.pop(caller, now))
        over_s = paid_at - now - self._credit_s
        self._paid_at[caller] = paid_at if over_s > 0 else paid_at + self._cost_s
        if len(self._paid_at) > MAX_CALLERS:
            del self._paid_at[next(iter(self._paid_at))]
        return max(0, math.ceil(over_s))

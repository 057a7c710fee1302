"""The wall clock, in the unit that logs use."""

import time
from datetime import UTC, date, datetime

DAY_MS = 86_400_000
FIRST_DAY = date(1970, 1, 1)  # of the Unix epoch
END_OF_TIME_MS = 2**62


def now_ms() -> int:
    """Return the time in milliseconds since the Unix epoch."""
    return time.time_ns() // 1_000_000


def as_datetime(at_ms: int) -> datetime:
    """Return a time in milliseconds as a datetime in UTC."""
    return datetime.fromtimestamp(at_ms / 1000, UTC)


def as_ms(at: datetime) -> int:
    """Return a datetime as a time in milliseconds."""
    return round(1000 * at.timestamp())

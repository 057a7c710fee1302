"""Counts what one user or tenant has spent today and this month, across threads and processes.

A ledger is a log with one event for each request. Writers append without a condition, so they never
make each other retry. Each event also repeats the newest balance that its writer had seen. A reader
starts from the balance in the last event, so it reads only what was written at about the same time,
however long the ledger is.
"""

import contextlib
from datetime import timedelta
from typing import Literal, cast

from msgspec import Struct

from perdure.core.event import Event, Record, stored
from perdure.core.log import PROJECT, KeyTaken, LogInfo
from perdure.core.spending import Spent
from perdure.store.aggregate import LogName
from perdure.store.contract import Store
from perdure.system.clock import DAY_MS, FIRST_DAY

LEDGER = "ledger"  # the kind of log

Period = Literal["day", "month"]


class Balance(Struct, frozen=True, omit_defaults=True):
    """The sums of a ledger up to position `through`, for one day and for that day's month."""

    through: int = 0
    day: int = 0  # since 1970, in UTC
    day_tokens: int = 0
    day_cost: float = 0.0
    month_tokens: int = 0
    month_cost: float = 0.0

    def spent(self, per: Period, now_ms: int) -> Spent:
        """Return what has been spent in the day or the month that holds `now_ms`."""
        if now_ms >= period_end_ms(per, self.day * DAY_MS):
            return Spent()
        if per == "day":
            return Spent(tokens=self.day_tokens, cost=self.day_cost)
        return Spent(tokens=self.month_tokens, cost=self.month_cost)

    def after(self, record: Record) -> "Balance":
        """Return the balance with the ledger's next record. A late clock counts for the new day."""
        event = cast(SpendingCounted, record.event)
        day, month = self.spent("day", record.at_ms), self.spent("month", record.at_ms)
        return Balance(
            through=record.seq,
            day=max(self.day, record.at_ms // DAY_MS),
            day_tokens=day.tokens + event.tokens,
            day_cost=round(day.cost + event.cost, 10),
            month_tokens=month.tokens + event.tokens,
            month_cost=round(month.cost + event.cost, 10),
        )


@stored("SpendingCounted")
class SpendingCounted(Event, frozen=True):
    """One request used this much. `request` is a random id, which keeps it from counting twice."""

    request: str
    tokens: int
    cost: float
    seen: Balance

    def key(self) -> str:
        return self.request


def ledger_name(by: Literal["user", "tenant"], name: str) -> LogName:
    """Return the name of a ledger. A tenant's names no user, and outlives the erasure of any."""
    return LogName(LEDGER, name) if by == "user" else LogName(LEDGER, PROJECT, name)


def period_end_ms(per: Period, at_ms: int) -> int:
    """Return the time at which the day or the month that holds `at_ms` ends, in UTC."""
    day = FIRST_DAY + timedelta(at_ms // DAY_MS)
    end = (
        day + timedelta(1) if per == "day" else (day.replace(day=1) + timedelta(31)).replace(day=1)
    )
    return (end - FIRST_DAY).days * DAY_MS


class Ledger:
    """A handle on one ledger. `balance` is as of the last `refresh`."""

    def __init__(self, store: Store, log: LogInfo) -> None:
        self.balance = Balance()
        self._store = store
        self._log = log.id

    async def refresh(self) -> None:
        """Bring `balance` up to all that any process has committed."""
        store, balance = self._store, self.balance
        head = await store.head(self._log)
        if head == balance.through:
            return
        records = await store.read(self._log, head - 1, limit=1)
        seen = cast(SpendingCounted, records[0].event).seen if records else Balance()
        if not seen.through < balance.through < head:
            balance = seen
        if balance.through < head - 1:
            records = await store.read(self._log, balance.through)
        for record in records:
            balance = balance.after(record)
        self.balance = balance

    async def count(self, request: str, tokens: int, cost: float) -> None:
        """Add what a request used. Counting the same `request` again does nothing."""
        await self.refresh()
        with contextlib.suppress(KeyTaken):
            counted = SpendingCounted(request, tokens, cost, self.balance)
            await self._store.append(self._log, [counted])

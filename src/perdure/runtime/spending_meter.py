"""Holds one thread's requests to the limits of its user and of that user's tenant.

A runner asks its meter before it marks a request, so a refused one leaves no trace of having been
sent. It has the meter count a request before it commits the outcome, so a crash between the two
loses no spending. Requests that are under way are not counted yet, and may overshoot a limit.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable, Sequence

from perdure.core import events as ev
from perdure.core import machine
from perdure.core.attempts import Attempt
from perdure.core.log import LogInfo
from perdure.core.spending import SPENDING_LIMIT, PeriodLimit
from perdure.core.thread import OVER_BUDGET, Thread
from perdure.errors import NotFound, StoreError
from perdure.runtime.model_client import ModelAttempt
from perdure.store.contract import Store
from perdure.store.ledger import Ledger, ledger_name, period_end_ms
from perdure.store.tenants import tenant_of
from perdure.system.clock import as_datetime


class SpendingMeter:
    """One runner's view of the ledgers that its thread's requests count in."""

    def __init__(self, store: Store, log: LogInfo, limits: Sequence[PeriodLimit]) -> None:
        self._store = store
        self._log = log
        self._limits = limits
        self._ledgers: dict[str, tuple[str, Ledger]] = {}  # by "user" or "tenant", with its name
        self._uncounted: dict[ModelAttempt, str] = {}  # with each one's id in the ledgers

    def started(self, attempt: ModelAttempt) -> None:
        """Note that a request is being sent, so that it is counted however it ends."""
        self._uncounted[attempt] = secrets.token_hex(8)

    async def update(self, ended: Iterable[ModelAttempt | None]) -> None:
        """Count the requests that have `ended`, and read the balances. It is safe to repeat."""
        for by in {limit.by for limit in self._limits} - self._ledgers.keys():
            owner = self._log.owner
            if name := owner if by == "user" else await tenant_of(self._store, owner):
                log = await self._store.open_log(*ledger_name(by, name), beside=self._log.id)
                self._ledgers[by] = (name, Ledger(self._store, log))
        for attempt in ended:
            if attempt in self._uncounted:
                await self._count(attempt)
        for _, ledger in self._ledgers.values():
            await ledger.refresh()

    async def aclose(self) -> None:
        """Count the requests that the runner leaves behind, as when its thread is deleted."""
        for attempt in list(self._uncounted):
            with contextlib.suppress(StoreError):
                await self._count(attempt)

    def refusal(
        self, thread: Thread, attempt: Attempt, now_ms: int
    ) -> ev.TurnFailed | ev.SideCallAbandoned | None:
        """Return the event to record in place of a request that a limit forbids."""
        if attempt.call and thread.side_calls[attempt.call].private:
            return None  # a hook is checking a tool's result, which must not be thrown away
        cause, detail = self._why_refused(attempt, now_ms)
        if not cause:
            return None
        if attempt.call:
            return ev.SideCallAbandoned(attempt.call, cause, detail)
        return machine.fail(thread.open_turn(), cause, detail)

    def _why_refused(self, attempt: Attempt, now_ms: int) -> tuple[str, str]:
        # A month comes before a day, so that the time which is given is when the user can go on.
        for limit in sorted(self._limits, key=lambda limit: limit.per == "day"):
            if limit.by not in self._ledgers:
                continue
            name, ledger = self._ledgers[limit.by]
            left = limit.of(name).less(ledger.balance.spent(limit.per, now_ms))
            if any(amount <= 0 for amount in left.limits().values()):
                whose = "Your" if limit.by == "user" else "Your organisation's"
                end = as_datetime(period_end_ms(limit.per, now_ms))
                return SPENDING_LIMIT, (
                    f"{whose} spending limit for the {limit.per} has been reached. "
                    f"It starts afresh on {end:%Y-%m-%d} at 00:00 UTC."
                )
            if left.cost is not None and attempt.model.prices is None:
                return OVER_BUDGET, (
                    f"The price of {attempt.model.id} is not known, so a quota of cost cannot be "
                    "kept. Pass Model(..., prices=Prices(...))."
                )
        return "", ""

    async def _count(self, attempt: ModelAttempt) -> None:
        usage, request = attempt.usage_or_estimate(), self._uncounted[attempt]
        tokens, cost = usage.input_tokens + usage.output_tokens, usage.cost or 0.0

        async def count_in(ledger: Ledger) -> None:
            with contextlib.suppress(NotFound):  # the user has been erased, and their ledger too
                await ledger.count(request, tokens, cost)

        if tokens or cost:
            await asyncio.gather(*(count_in(ledger) for _, ledger in self._ledgers.values()))
        del self._uncounted[attempt]

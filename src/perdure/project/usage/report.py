"""Reports a period's usage over all of a store's logs.

Each log's tally is cached in the open store, so a report reads only what is new.
Owners come from the catalogue every time, so the name of an erased user is never shown.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from typing import Literal, NamedTuple, get_args

from msgspec import Struct, convert
from msgspec.structs import asdict

from perdure.audit.usage_totals import (
    ERASED_USERS,
    MAX_TALLIES,
    SPENDING,
    Tally,
    Totals,
    purpose_of,
)
from perdure.core.log import PROJECT, THREAD, LogInfo
from perdure.errors import InputError, NotFound
from perdure.project.evals.results import EVALS
from perdure.store.aggregate import Aggregate
from perdure.store.contract import PAGE, Store
from perdure.store.tenants import tenant_of
from perdure.system.clock import DAY_MS, FIRST_DAY, as_datetime, now_ms

DEFAULT_DAYS = 30
MAX_DAYS = 3660
ERASED_USER = "(erased)"  # stands for all erased users together
NO_TENANT = "(none)"

Dimension = Literal["day", "tenant", "user", "model", "purpose"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)


class UsagePeriod(NamedTuple):
    """A range of whole days in UTC, with both ends included."""

    since: date
    until: date

    @property
    def days(self) -> int:
        """The number of days in the period."""
        return (self.until - self.since).days + 1


class UsageRow(Struct, frozen=True, kw_only=True):
    """One row of a report. Fields that it is not grouped by are null.

    `cost` is null if any of its requests is `unpriced`.
    """

    day: date | None = None
    tenant: str | None = None
    user: str | None = None
    model: str | None = None
    purpose: str | None = None
    requests: int
    failed: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cost: float | None
    known_cost: float
    unpriced: int

    @property
    def price(self) -> str:
        """The cost as text for people."""
        return Totals(known_cost=self.known_cost, unpriced=self.unpriced).price


class UsageKey(NamedTuple):
    """The finest grouping of a report."""

    day: date
    user: str
    model: str
    purpose: str
    tenant: str = NO_TENANT


def period(days: int | None, since: date | None, until: date | None) -> UsagePeriod:
    """Return the period that ends at `until`, by default today, and has `days` or starts at
    `since`.
    """
    if days and since:
        raise InputError("Give either days or since, not both.")
    last = until or as_datetime(now_ms()).date()
    count = (last - since).days + 1 if since else days or DEFAULT_DAYS
    if days is not None and days <= 0:
        raise InputError("A period needs at least one day.")
    if count <= 0:
        raise InputError(f"The first day, {since}, is after the last day, {last}.")
    if count > MAX_DAYS:
        raise InputError("That period is over ten years long. Choose a shorter one.")
    if last < FIRST_DAY:
        raise InputError(f"There is no usage as early as {last}. Choose a later last day.")
    return UsagePeriod(last - timedelta(count - 1), last)


def dimensions(given: Iterable[str]) -> list[Dimension]:
    """Parse the `given` texts, such as "day,model", into the dimensions to group by."""
    names = [name for text in given for name in text.lower().replace(",", " ").split()]
    if wrong := [name for name in names if name not in DIMENSIONS]:
        raise InputError(f"Usage is not kept by {wrong[0][:40]!r}. Use: {', '.join(DIMENSIONS)}.")
    return [known for name in dict.fromkeys(names) for known in DIMENSIONS if known == name]


async def read_usage(
    store: Store, span: UsagePeriod, user: str | None = None, tenant: str | None = None
) -> dict[UsageKey, Totals]:
    """Return the usage in `store` during `span`, of one `user`, of one `tenant` or of all."""
    first, last = ((day - FIRST_DAY).days for day in span)
    logs = [
        log
        for kind in (THREAD, EVALS, SPENDING)
        for log in await _since(store, kind, first * DAY_MS)
    ]
    found: defaultdict[UsageKey, Totals] = defaultdict(Totals)
    tenants: dict[str, str | None] = {}  # by owner
    for position, log in enumerate(logs):
        is_spending = log.kind == SPENDING  # it holds days from before it was created
        owner = ERASED_USER if is_spending and log.name == ERASED_USERS else log.owner
        if user not in (None, _shown(owner)) or (
            log.created_ms // DAY_MS > last and not is_spending
        ):
            continue
        with contextlib.suppress(NotFound):  # it was erased meanwhile
            if log.owner not in tenants:
                tenants[log.owner] = await tenant_of(store, log.owner)
            if tenant not in (None, tenants[log.owner]):
                continue
            group = tenants[log.owner] or NO_TENANT
            tally = await Aggregate(store, Tally, log.id).load(log, keep=position < MAX_TALLIES)
            for line, totals in tally.lines.items():
                if first <= line.day <= last:
                    day, purpose = FIRST_DAY + timedelta(line.day), purpose_of(log, line.purpose)
                    found[UsageKey(day, owner, line.model, purpose, group)] += totals
    return found


def grouped(usage: dict[UsageKey, Totals], by: Sequence[Dimension]) -> list[UsageRow]:
    """Sum `usage` by the dimensions `by`, sorted by day and then by falling cost.

    With no dimensions, the result is one row with the total.
    """
    groups: defaultdict[tuple[object, ...], Totals] = defaultdict(
        Totals, {} if by else {(): Totals()}
    )
    for cell, totals in usage.items():
        groups[tuple(getattr(cell, name) for name in by)] += totals
    rows = []
    for values, totals in groups.items():
        named = {str(name): _shown(str(value)) for name, value in zip(by, values, strict=True)}
        rows.append(usage_row(totals, **named))
    return sorted(rows, key=lambda r: (r.day or FIRST_DAY, -r.known_cost, -r.input_tokens, str(r)))


def usage_row(totals: Totals, **names: str) -> UsageRow:
    """Return `totals` as a row, with the `names` of the group that they belong to."""
    known = round(totals.known_cost, 10)
    costs = {"known_cost": known, "cost": None if totals.unpriced else known}
    return convert({**asdict(totals), **costs, **names}, UsageRow)


def dimensions_in(usage: dict[UsageKey, Totals]) -> list[Dimension]:
    """Return the dimensions worth a table each. The tenant is one only if there are tenants."""
    has_tenants = any(cell.tenant != NO_TENANT for cell in usage)
    return [name for name in DIMENSIONS if has_tenants or name != "tenant"]


async def _since(store: Store, kind: str, since_ms: int) -> list[LogInfo]:
    """Return the logs written since `since_ms`, without listing the older part of the catalogue."""
    limit = PAGE
    while len(logs := await store.list_logs(kind=kind, limit=limit)) == limit:
        if logs[-1].updated_ms < since_ms:
            break
        limit *= 8
    return [log for log in logs if log.updated_ms >= since_ms]


def _shown(owner: str) -> str:
    return "(project)" if owner == PROJECT else owner

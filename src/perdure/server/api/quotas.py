"""The route that shows how much of each spending limit has been used."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from perdure.core.spending import Spent
from perdure.server.access import UserRequest
from perdure.server.routing import Page, RouteGroup
from perdure.store.ledger import Ledger, ledger_name, period_end_ms
from perdure.system.clock import as_datetime, now_ms

route = RouteGroup("Usage")


class QuotaRow(Struct):
    """One limit of the user or tenant `name`. A `cost` is in US dollars."""

    by: Literal["user", "tenant"]
    name: str
    per: Literal["day", "month"]
    measure: str
    limit: float
    used: float
    resets: datetime


@route("GET", "/api/quotas")
async def list_quotas(req: UserRequest) -> Page[QuotaRow]:
    """The caller's spending limits, and for an operator those of their tenant too."""
    tenant = req.identity.tenant if req.identity.operator else None
    return Page(await quota_rows(req, req.user, tenant))


async def quota_rows(req: UserRequest, user: str | None, tenant: str | None) -> list[QuotaRow]:
    """Return the limits of `user` and of `tenant`. The caller must be allowed to see them."""
    store, now, rows = req.engine.store, now_ms(), []
    for limit in req.engine.spec.period_limits:
        if (name := user if limit.by == "user" else tenant) is None:
            continue
        spent, resets = Spent(), as_datetime(period_end_ms(limit.per, now))
        if log := await store.find_log(*ledger_name(limit.by, name)):
            ledger = Ledger(store, log)
            await ledger.refresh()
            spent = ledger.balance.spent(limit.per, now)
        rows += [
            QuotaRow(limit.by, name, limit.per, measure, most, getattr(spent, measure), resets)
            for measure, most in limit.of(name).limits().items()
        ]
    return rows

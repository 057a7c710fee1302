"""Routes that list a thread's model requests, and explain what each one contained."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from perdure.audit.explain import Omission, Part, StepDecision
from perdure.audit.usage_totals import thread_totals
from perdure.core import events as ev
from perdure.core.log import LogInfo
from perdure.core.usage import Usage
from perdure.project.usage.report import UsageRow, usage_row
from perdure.runtime.resolved_models import label_of
from perdure.server.access import UserRequest
from perdure.server.routing import PAGE_ITEMS, Cursor, Id, Limit, Number, Page, RouteGroup, paged
from perdure.store.contract import Store
from perdure.system.clock import as_datetime

route = RouteGroup("Inspection")


class ModelRequest(Struct):
    """`purpose` is empty for the conversation's own. `tokens` is the estimate made before it.

    `compacted` says that history was cut since the conversation's last request. A `copied` one
    was made by the thread that this is a fork of, and is counted there. `usage` is null if the
    provider reported none, as for a request that was stopped: its cost is then not known.
    """

    number: int
    seq: int
    at: datetime
    purpose: str
    model: str
    tokens: int
    window: int | None
    compacted: bool
    outcome: Literal["replied", "failed", "interrupted"] | None = None
    seconds: float | None = None
    usage: Usage | None = None
    copied: bool = False


class Explained(Struct):
    number: int
    model: str
    purpose: str
    tokens: int
    reported_tokens: int | None
    parts: tuple[Part, ...]
    left_out: tuple[Omission, ...]
    cache: str
    cache_broken_by: tuple[str, ...]
    agent: str
    enabled: tuple[str, ...]
    settings: dict[str, Any]
    decisions: tuple[StepDecision, ...]


@route("GET", "/api/threads/{id}/requests")
async def list_requests(
    req: UserRequest, id: Id, limit: Limit = PAGE_ITEMS, cursor: Cursor = ""
) -> Page[ModelRequest]:
    """Each request with its time, tokens and cost, side calls included."""
    return paged(await requests_of(req.engine.store, await req.log(id)), cursor, limit)


@route("GET", "/api/threads/{id}/usage")
async def get_thread_usage(req: UserRequest, id: Id) -> Page[UsageRow]:
    """What a thread and its children have used, by purpose. A fork's copied part is left out."""
    return Page(await usage_rows(req.engine.store, await req.log(id)))


@route("GET", "/api/threads/{id}/requests/{number}")
async def explain_request(req: UserRequest, id: Id, number: Number) -> Explained:
    """Where each part of a request came from, and what was left out of it."""
    found = await req.user_store.explain(id, call=number)
    return Explained(number, *(getattr(found, name) for name in Explained.__struct_fields__[1:]))


async def usage_rows(store: Store, log: LogInfo) -> list[UsageRow]:
    """Return a row for each purpose of a thread's requests, with those of its children."""
    by_purpose = await thread_totals(store, log)
    return [usage_row(totals, purpose=purpose) for purpose, totals in by_purpose.items()]


async def requests_of(store: Store, log: LogInfo) -> list[ModelRequest]:
    """Return every model request of a thread, with its outcome, from the thread's log."""
    requests: dict[int, ModelRequest] = {}
    purposes, compacted = {"": ""}, False
    async for record in store.scan(log.id):
        at = as_datetime(record.at_ms)
        match event := record.event:
            case ev.SideCallOpened():
                purposes[event.call] = event.purpose
            case ev.PrefixCut():
                compacted = True
            case ev.ModelCalled():
                is_main = not event.call
                requests[event.ordinal] = ModelRequest(
                    number=event.ordinal,
                    seq=record.seq,
                    at=at,
                    purpose=purposes[event.call],
                    model=label_of(event.model),
                    tokens=event.tokens,
                    window=event.window,
                    compacted=compacted and is_main,
                )
                if is_main:
                    compacted = False
            case ev.ModelReplied() | ev.ReplyHeld() | ev.ModelFailed():
                request = requests[event.ordinal]
                if request.outcome:  # this is the verdict on a held reply
                    continue
                request.outcome = "failed" if isinstance(event, ev.ModelFailed) else "replied"
                request.seconds, request.usage = (at - request.at).total_seconds(), event.usage
            case ev.ModelInterrupted():
                requests[event.ordinal].outcome = "interrupted"
            case ev.Forked():
                for request in requests.values():
                    request.copied = True
    return list(requests.values())

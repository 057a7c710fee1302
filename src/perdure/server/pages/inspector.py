"""The inspector page: a thread's timeline, its context size by step, and any request's parts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from starlette.responses import Response

from perdure.audit.usage_totals import Totals, thread_totals
from perdure.client.store import AsyncStore
from perdure.client.timeline import describe, type_name
from perdure.core import events as ev
from perdure.core.event import Record
from perdure.core.log import LogInfo
from perdure.server.access import UserRequest
from perdure.server.api.inspection import ModelRequest, requests_of
from perdure.server.api.operator_access import list_shared_threads
from perdure.server.api.threads import thread_row
from perdure.server.pages.render import address, page
from perdure.server.routing import Cursor, Id, Number, RouteGroup
from perdure.system.clock import as_datetime
from perdure.visibility.viewer import scan_shown

route = RouteGroup("Pages")

EVENTS = 200  # on one page
BARS = 200


class ContextBar(NamedTuple):
    """One bar of the context chart: one step's request, or in a long thread a group's largest."""

    request: ModelRequest
    compacted: bool


@route("GET", "/threads/{id}/inspect")
async def inspect(
    req: UserRequest, id: Id, request: Number | None = None, first: Number | None = None
) -> Response:
    link = partial(address, req.base, "threads", id, "inspect")
    return await _inspector(req, await req.log(id), link, request, first, thread=id)


@route("GET", "/operator/threads", level="any operator")
async def shared_threads(req: UserRequest, cursor: Cursor = "") -> Response:
    return await page(req, "shared-threads", shared=await list_shared_threads(req, cursor=cursor))


@route("GET", "/operator/threads/inspect", level="any operator")
async def inspect_shared(
    req: UserRequest,
    user: Id,
    thread: Id,
    request: Number | None = None,
    first: Number | None = None,
) -> Response:
    log = await req.shared_thread(user, thread)
    link = partial(address, req.base, "operator", "threads", "inspect", user=user, thread=thread)
    return await _inspector(req, log, link, request, first, shared_by=user, section="operator")


async def _inspector(
    req: UserRequest,
    log: LogInfo,
    link: Callable[..., str],
    request: int | None,
    first: int | None,
    **values: str,
) -> Response:
    """Render the inspector of `log`, which the caller may read. `link` makes its own addresses."""
    store = req.engine.store
    owners_store = AsyncStore(store, only=log.owner, end_user=req.end_user)
    requests, by_purpose = await requests_of(store, log), await thread_totals(store, log)
    explained = await owners_store.explain(log.name, call=request) if request else None
    near = explained.seq if explained else 1
    first = first or (near - 1) // EVENTS * EVENTS + 1
    by_number = {one.number: one for one in requests}
    events = [
        (
            *(record.seq, as_datetime(record.at_ms), type_name(record), describe(record.event)),
            by_number.get(record.event.ordinal) if type(record.event) is ev.ModelCalled else None,
        )
        for record in await _records(req, log, first)
    ]
    steps = [one for one in requests if not one.purpose]
    return await page(
        req,
        "inspector",
        link=link,
        whole=not req.end_user,
        row=await thread_row(req, log),
        usage=sum(by_purpose.values(), Totals()),
        by_purpose=by_purpose,
        requests=requests,
        steps=len(steps),
        bars=_bars(steps),
        explained=explained,
        events=events,
        earlier=max(1, first - EVENTS) if first > 1 else None,
        later=first + EVENTS if first + EVENTS <= log.head else None,
        **values,
    )


async def _records(req: UserRequest, log: LogInfo, first: int) -> list[Record]:
    """Return a page of the timeline. An operator's has every event, rejected answers included."""
    store = req.engine.store
    if not req.end_user:
        return await store.read(log.id, first - 1, limit=EVENTS)
    shown = scan_shown(store, log.id, end_user=True)
    records = [record async for record in shown if first <= record.seq < first + EVENTS]
    return sorted(records, key=lambda record: record.seq)


def _bars(steps: list[ModelRequest]) -> list[ContextBar]:
    size, found = max(1, -(-len(steps) // BARS)), []
    for start in range(0, len(steps), size):
        run = steps[start : start + size]
        largest = max(run, key=lambda step: step.tokens)
        found.append(ContextBar(largest, any(step.compacted for step in run)))
    return found

"""Presents automations to an operator, with times and statuses but none of a thread's content."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, cast

from perdure.channels.deliveries import State
from perdure.channels.outbox import progress
from perdure.core.log import PROJECT, THREAD, LogInfo
from perdure.project.automations import runs
from perdure.project.automations.runs import Ending, RunClaimed
from perdure.project.automations.settings import Automation
from perdure.store.contract import GONE, Store
from perdure.system.clock import as_datetime

RECENT_RUNS = 10
EVENTS_PER_RUN = 4  # with an erasure


@dataclass(frozen=True, slots=True)
class DeliveryRow:
    """The state of one delivery of a run's result."""

    to: str
    state: State
    cause: str | None
    next_try: datetime | None


@dataclass(frozen=True, slots=True)
class RunRow:
    """A run of an automation. One that was "skipped" or "missed" has no thread.

    Nor has a workflow's, whose `id` is also the id of that workflow's run.
    """

    id: str
    scheduled: datetime
    manual: bool
    status: Literal["running", "waiting", "skipped", "missed"] | Ending
    cause: str | None
    user: str | None
    thread: str | None
    summary: str | None
    deliveries: list[DeliveryRow]


@dataclass(frozen=True, slots=True)
class AutomationRow:
    """An automation and its recent `runs`, newest first.

    One that is turned off has no `next`, and a review has no `user`.
    """

    name: str
    title: str
    review: bool
    workflow: str | None
    schedule: str
    in_words: str
    timezone: str
    user: str | None
    budget: dict[str, float]
    to: list[str]
    next: datetime | None
    runs: list[RunRow]


async def overview(
    store: Store | None, automation: Automation, now_ms: int, count: int = RECENT_RUNS
) -> AutomationRow:
    """Return the row for `automation` as of `now_ms`, with its last `count` runs in `store`."""
    schedule = automation.schedule
    return AutomationRow(
        name=automation.name,
        title=automation.title,
        review=automation.is_review,
        workflow=automation.workflow.name if automation.workflow else None,
        schedule=schedule.cron,
        in_words=schedule.in_words(),
        timezone=schedule.zone.key,
        user=None if automation.is_review else automation.user,
        budget=automation.budget.limits(),
        to=list(automation.to),
        next=as_datetime(schedule.around(now_ms)[1]) if automation.enabled else None,
        runs=await _recent(store, automation.name, count) if store else [],
    )


async def _recent(store: Store, name: str, count: int) -> list[RunRow]:
    """Return the latest runs, and the open run however many ticks were skipped after it."""
    if (log := await store.find_log(runs.AUTOMATION, PROJECT, name)) is None:
        return []
    tail = await store.read(log.id, max(0, log.head - EVENTS_PER_RUN * count - runs.TAIL))
    claims = [record.seq for record in tail if isinstance(record.event, RunClaimed)][-count:]
    shown = {*claims, await runs.open_run(store, log.id, log.head)} - {0}
    return [await run_row(store, log, run) for run in sorted(shown, reverse=True)]


async def run_row(store: Store, log: LogInfo, run: int) -> RunRow:
    """Return the row for `run` in the automation's `log`."""
    (record,) = await store.read(log.id, run - 1, limit=1)
    claim, name = cast(RunClaimed, record.event), runs.run_name(log.name, record)
    end, began = await runs.ended(store, log.id, run), await runs.started(store, log.id, run)
    found = await store.logs_by_id([began.log]) if began else []
    target = next((one for one in found if one.status != GONE), None)
    waits = target and target.status == "waiting"
    return RunRow(
        id=name,
        scheduled=as_datetime(claim.tick_ms),
        manual=claim.manual,
        status=end.status if end else claim.passed or ("waiting" if waits else "running"),
        cause=(end.cause or None) if end else None,
        user=target.owner if target else None,
        thread=target.name if target and target.kind == THREAD else None,
        summary=(end.summary or None) if end else None,
        deliveries=[await _delivery(store, to, id) for to, id in (end.deliveries if end else ())],
    )


async def _delivery(store: Store, to: str, log: str) -> DeliveryRow:
    so_far = await progress(store, log)
    due = as_datetime(so_far.due_ms) if so_far.due_ms else None
    return DeliveryRow(to, so_far.state, so_far.cause or None, due)

"""The methods of an open store that list, read and signal the runs of workflows."""

import contextlib
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, cast

from perdure.client.scope import UserScope
from perdure.core import events as ev
from perdure.core.events.workflows import (
    SignalReceived,
    StepAwaits,
    StepEnded,
    StepKind,
    StepOutcome,
    StepStarted,
)
from perdure.core.log import WORKFLOW, LogInfo
from perdure.errors import InputError, NotFound
from perdure.store.contract import Store
from perdure.system.clock import as_datetime
from perdure.threads import signals
from perdure.threads.inputs import checked_id, checked_json

RunStatus = Literal["running", "waiting", "failed", "completed", "cancelled"]


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A workflow's run. `wakes` is when its next sleep or time-out is over, if it is waiting."""

    id: str
    workflow: str
    status: RunStatus
    started: datetime
    updated: datetime
    wakes: datetime | None


@dataclass(frozen=True, slots=True)
class StepInfo:
    """A step of a run. It has no `outcome` until it ends, and `value` is JSON if it is shown.

    `thread` or `run` is the id of what it awaits, if that still exists.
    """

    number: int
    kind: StepKind
    name: str
    started: datetime
    tries: int = 1
    ended: datetime | None = None
    outcome: StepOutcome | None = None
    value: str | None = None
    thread: str | None = None
    run: str | None = None


def is_internal(log: LogInfo) -> bool:
    """Return whether a run is one of Perdure's own, such as a delivery."""
    return log.agent.startswith(f"{signals.NAME_PREFIX}\t")


async def run_info(store: Store, log: LogInfo) -> RunInfo:
    """Return how the run with this log stands."""
    ended = await store.find(log.id, ev.end_key(signals.RUN_TURN))
    status = cast(ev.TurnEnded, ended.event).status if ended else log.status
    return RunInfo(
        id=log.name,
        workflow=log.agent.removeprefix(signals.NAME_PREFIX),
        status=cast(RunStatus, status),
        started=as_datetime(log.created_ms),
        updated=as_datetime(log.updated_ms),
        wakes=as_datetime(log.due_ms) if log.due_ms and status == "waiting" else None,
    )


async def read_steps(
    store: Store, log: LogInfo, first: int, count: int, *, end_user: bool
) -> list[StepInfo]:
    """Return up to `count` steps from the number `first`. An end user is shown no results."""
    steps: dict[int, StepInfo] = {}
    async for record in store.scan(log.id):
        event, at = record.event, as_datetime(record.at_ms)
        if not isinstance(event, StepStarted | StepAwaits | StepEnded):
            continue
        if not first <= (number := event.step) < first + count:
            continue
        step = steps.get(number)
        if isinstance(event, StepStarted):
            started, tries = (step.started, step.tries + 1) if step else (at, 1)
            steps[number] = StepInfo(number, event.kind, event.name, started, tries)
        elif step and isinstance(event, StepEnded):
            value = None if end_user else event.value
            steps[number] = replace(step, ended=at, outcome=event.outcome, value=value)
        elif step and isinstance(event, StepAwaits):
            with contextlib.suppress(NotFound):  # it has been deleted
                other = await store.get_log(event.log)
                thread, run = (None, other.name) if other.kind == WORKFLOW else (other.name, None)
                steps[number] = replace(step, thread=thread, run=run)
    return [steps[number] for number in sorted(steps)]


class UserRuns(UserScope):
    """The methods of an open store that deal with workflows. They need none of their code."""

    async def runs(self, *, user: str | None = None, limit: int | None = None) -> list[RunInfo]:
        """Return a user's workflow runs, the most recently active first.

        Args:
            user: The user whose data this is. The default is the local user.
            limit: The most runs to return. The default is all.
        """
        if not (limit is None or (type(limit) is int and limit > 0)):
            raise InputError(f"limit is {limit!r}. Give a whole number from 1 up.")
        logs = await self._store.list_logs(kind=WORKFLOW, owner=self._owner(user))
        own = [log for log in logs if log.head and not is_internal(log)]
        return [await run_info(self._store, log) for log in own[:limit]]

    async def signal(
        self,
        id: str,
        name: str,
        data: Any = None,
        *,
        user: str | None = None,
        signal_id: str | None = None,
    ) -> None:
        """Send a signal to a workflow's run. It is kept until the run waits for it.

        Raises NotFound if there is no such run, and Conflict if it has ended.

        Args:
            id: The run's id.
            name: The name that the workflow gives to `wait_for`.
            data: JSON, which `wait_for` returns.
            user: The user whose run it is. The default is the local user.
            signal_id: An id for the signal, so that sending it again does nothing.
        """
        once = "" if signal_id is None else checked_id(signal_id, "signal_id")
        event = SignalReceived(
            checked_id(name, "A signal's name"), once, checked_json(data, "data")
        )
        log = await signals.find_run(self._store, self._owner(user), checked_id(id, "id"))
        await signals.signal(self._store, log, event)

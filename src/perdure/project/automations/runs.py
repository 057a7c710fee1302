"""Reads and writes an automation's log of runs. A run is numbered by the position of its claim.

One run is open at a time, and a workflow takes it to its end. A claim is keyed by its tick, so a
tick fires once. The log holds no prompt and no answer, and its user's name is erased with their
thread.
"""

from typing import Literal, cast

from perdure.core.event import Content, Event, Record, stored
from perdure.core.log import PROJECT, LogInfo, Logs
from perdure.errors import Conflict
from perdure.store.aggregate import Aggregate, LogState
from perdure.store.contract import Store
from perdure.system.clock import as_datetime
from perdure.workflows.internal import store_internal_run

AUTOMATION = "automation"  # the kind of log
RUNNER = "\tautomations"  # the workflow that takes each run to its end
TAIL = 20  # events read at a time, from the end

Ending = Literal["completed", "failed", "cancelled", "erased"]


@stored("RunClaimed")
class RunClaimed(Event, frozen=True):
    """A tick or a `manual` run was claimed. If it is `passed` over, `behind` is the open run."""

    tick_ms: int
    manual: bool = False
    passed: Literal["", "skipped", "missed"] = ""
    behind: int = 0

    def key(self) -> str | None:
        return None if self.manual else f"tick:{self.tick_ms}"


@stored("RunStarted")
class RunStarted(Event, frozen=True):
    """The run's prompt was sent or its workflow started, at position `turn` of another log."""

    run: int
    turn: int
    log: str  # the id of that log
    user: Content[str] = ""

    def key(self) -> str:
        return f"started:{self.run}"


@stored("RunEnded")
class RunEnded(Event, frozen=True):
    """A run ended. `deliveries` has the id of each delivery's log, by destination."""

    run: int
    status: Ending
    cause: str = ""
    deliveries: tuple[tuple[str, str], ...] = ()
    summary: Content[str] = ""  # of a review

    def key(self) -> str:
        return f"ended:{self.run}"


async def open_runs(store: Store, name: str) -> LogInfo:
    """Return the log of the automation `name`, creating it if need be."""
    return await store.open_log(AUTOMATION, PROJECT, name)


async def open_run(store: Logs, log: str, head: int) -> int:
    """Return the run that has not ended as of `head`, or 0, reading `log` from that end."""
    for end in range(head, 0, -TAIL):
        for record in reversed(await store.read(log, max(0, end - TAIL), limit=min(end, TAIL))):
            if (run := _open_after(record)) is not None:
                return run
    return 0


def _open_after(record: Record) -> int | None:
    """Return the run that is open after `record`, 0 if none is, or None if it does not tell."""
    match record.event:
        case RunClaimed(passed=passed, behind=behind):
            return behind if passed else record.seq
        case RunStarted(run=run):
            return run
        case RunEnded():
            return 0
    return None


class _OpenRun(LogState):
    """The automation's run that has not ended, or 0."""

    run = 0

    @property
    def size(self) -> int:
        return 1

    async def skip_to(self, logs: Logs, head: int) -> None:
        self.head, self.run = head, await open_run(logs, self.log, head)

    def apply(self, record: Record) -> None:
        if (run := _open_after(record)) is not None:
            self.run = run


async def claim_tick(store: Store, name: str, tick_ms: int, *, missed: bool) -> None:
    """Claim the tick at `tick_ms` for the automation `name`, unless a process has done so.

    The tick is recorded but not run if it was `missed`, or if the last run has not ended.
    """

    def decide(state: _OpenRun) -> list[Event]:
        if missed:
            return [RunClaimed(tick_ms, passed="missed", behind=state.run)]
        return [RunClaimed(tick_ms, passed="skipped" if state.run else "", behind=state.run)]

    log = await open_runs(store, name)
    await Aggregate(store, _OpenRun, log.id).update(decide, RunClaimed(tick_ms).key())
    await start_open_run(store, log)


async def claim_now(store: Store, name: str, now_ms: int) -> int:
    """Claim a manual run of `name`, and return it. Raise Conflict if the last one has not ended."""

    def decide(state: _OpenRun) -> list[Event]:
        if state.run:
            raise Conflict(f"The last run of {name} has not ended. Wait, or cancel its turn.")
        return [RunClaimed(now_ms, manual=True)]

    log = await open_runs(store, name)
    try:
        return (await Aggregate(store, _OpenRun, log.id).update(decide)).seq
    finally:
        await start_open_run(store, log)


async def start_open_run(store: Store, log: LogInfo) -> LogInfo | None:
    """Return the workflow's run for the open run in an automation's `log`, and store it if need be.

    A process may die between a claim and this. So every process does it at its start, and after
    each attempt at a claim, whoever made that claim.
    """
    if not (run := await open_run(store, log.id, await store.head(log.id))):
        return None
    arguments = {"name": log.name, "run": run}
    return await store_internal_run(store, RUNNER, log, f"{log.id}:{run}", arguments)


async def started(store: Store, log: str, run: int) -> RunStarted | None:
    """Return the event that started `run` in `log`, if there is one."""
    record = await store.find(log, RunStarted(run, 0, "").key())
    return cast(RunStarted, record.event) if record else None


async def ended(store: Store, log: str, run: int) -> RunEnded | None:
    """Return the event that ended `run` in `log`, if there is one."""
    record = await store.find(log, RunEnded(run, "completed").key())
    return cast(RunEnded, record.event) if record else None


def run_name(name: str, record: Record) -> str:
    """Return the name of a run and its thread, from the automation's `name` and the claim's
    `record`.
    """
    claim = cast(RunClaimed, record.event)
    dated = f"{name}-{as_datetime(claim.tick_ms):%Y%m%dT%H%MZ}"
    return f"{dated}-{record.seq}" if claim.manual else dated

"""The workflow that takes an automation's claimed run to its end.

It belongs to the project, since it must outlive the erasure of the run's user. So its steps take
and return only ids and positions. Each of their writes is keyed, and can be repeated.
"""

import contextlib
import json
from functools import partial
from typing import NamedTuple, cast

from msgspec.structs import replace

from perdure.agent.thread import require_agent
from perdure.channels import migration
from perdure.channels.background import log_failure
from perdure.channels.deliveries import DeliveryOwed, Destination
from perdure.channels.outbox import Outbox
from perdure.channels.outcomes import TurnSummary, summary_of
from perdure.channels.slack.poster import SLACK, SlackPoster
from perdure.components.titles import MAX_CHARS, Titled
from perdure.core.event import Record, Source
from perdure.core.log import PROJECT, THREAD, KeyTaken, LogInfo, SourceErased
from perdure.core.text import clip, one_line
from perdure.errors import ConfigError, InputError, NotFound, StoreError, TurnFailed
from perdure.project.automations import runs
from perdure.project.automations.runs import RunClaimed, RunEnded, RunStarted
from perdure.project.automations.settings import Automation, Automations
from perdure.project.project import Project
from perdure.runtime.engine import Engine
from perdure.store.contract import LogStatus
from perdure.system.clock import as_datetime, now_ms
from perdure.threads.inputs import checked_message
from perdure.threads.signals import RUN_TURN
from perdure.workflows.context import WorkflowContext
from perdure.workflows.internal import InternalWorkflow, repeatable
from perdure.workflows.runs import open_run
from perdure.workflows.watching import Host, TurnNews, host_of, watch

MESSAGE_ID = "prompt"
DELIVERIES = "\tdeliveries of automations"
UNKNOWN_MS = 3_600_000  # until a run of an automation that is not in the settings is given up
MAX_WEBHOOK_CHARS = 100_000


class _Run(NamedTuple):
    """An open run: its automation's settings and log, and its number, name and time."""

    automation: Automation
    log: LogInfo
    number: int
    name: str
    tick_ms: int


class AutomationRunner:
    """Runs the claimed runs of the `given` automations on `engine`, and delivers their results."""

    def __init__(self, project: Project, given: Automations, engine: Engine) -> None:
        self._project = project
        self._automations = given.all
        self._engine = engine
        self._store = store = engine.store
        self._hosts: list[Host] = [engine, *(a.workflow for a in given.all.values() if a.workflow)]
        destinations: dict[str, Destination] = {**given.webhooks}
        if given.slack:
            destinations[SLACK] = SlackPoster(given.slack, store)
        self.outbox = Outbox(store, DELIVERIES, destinations)
        self.workflow = InternalWorkflow(self._run, runs.RUNNER, store)

    async def recover(self) -> None:
        """Give each open run and delivery its workflow's run, if it has none yet."""
        start = partial(runs.start_open_run, self._store)
        await self.outbox.migrate()
        await migration.hand_over(self._store, runs.RUNNER, start)
        for log in await self._store.list_logs(kind=runs.AUTOMATION, owner=PROJECT):
            await start(log)

    async def _run(self, flow: WorkflowContext, name: str, run: int) -> None:
        turn, heard = await flow.step(self._begin, name, run), ""
        while turn:
            news = await watch(flow, self._hosts, *turn, heard)
            if await flow.step(self._report, name, run, *turn, news):
                return
            heard = news.mark

    @repeatable
    async def _begin(self, name: str, number: int) -> tuple[str, int] | None:
        """Start the run's turn, and return its log and position. Return None if the run is over."""
        if (run := await self._open(name, number)) is None:
            return None
        try:
            began = await runs.started(self._store, run.log.id, number)
            if began is None and run.automation.is_review:
                await self._end(run.log, await self._review(run))
                return None
            began = began or await self._start(run)
        except (NotFound, SourceErased):
            await self._end(run.log, RunEnded(number, "erased"))
            return None
        except (ConfigError, InputError) as error:
            log_failure(f"start the automation {name!r}", error)
            await self._end(run.log, RunEnded(number, "failed", "thread_taken"))
            return None
        return began.log, began.turn

    @repeatable
    async def _report(self, name: str, number: int, log: str, turn: int, news: TurnNews) -> bool:
        """Deliver the `news` of the run's turn, and return whether the run is over."""
        if (run := await self._open(name, number)) is None:
            return True
        try:
            target = await self._store.get_log(log)
            if news.state == "unserved" and not host_of(self._hosts, target.agent):
                ending = RunEnded(number, "failed", "agent_renamed")
            elif news.state == "erased":
                ending = RunEnded(number, "erased")
            elif news.state in ("unserved", "later"):
                return False
            else:
                outcome = await summary_of(self._store, target, turn, news)
                owed = await self._deliver(run, outcome, news.mark, target)
                if outcome.status == "waiting":
                    return False
                ending = RunEnded(number, outcome.status, outcome.cause, owed)
        except (NotFound, SourceErased):
            if news.is_wait:  # perhaps only the request has gone, and the next look will tell
                return False
            ending = RunEnded(number, "erased")
        await self._end(run.log, ending)
        return True

    async def _open(self, name: str, number: int) -> _Run | None:
        """Return the run, or None if it is over."""
        log = await runs.open_runs(self._store, name)
        if await runs.ended(self._store, log.id, number):
            return None
        (claim,) = await self._store.read(log.id, number - 1, limit=1)
        tick_ms = cast(RunClaimed, claim.event).tick_ms
        if automation := self._automations.get(name):
            return _Run(automation, log, number, runs.run_name(name, claim), tick_ms)
        if now_ms() < tick_ms + UNKNOWN_MS:
            raise LookupError(
                f"This process has no automation {name!r}, so its run is left to one that has."
            )
        await self._end(log, RunEnded(number, "failed", "automation_removed"))
        return None

    async def _end(self, log: LogInfo, ending: RunEnded) -> None:
        with contextlib.suppress(KeyTaken):
            await self._store.append(log.id, [ending])

    async def _start(self, run: _Run) -> RunStarted:
        user, arguments = run.automation.user, run.automation.arguments
        if workflow := run.automation.workflow:
            log = await open_run(self._store, workflow._spec.name, user, run.name, arguments)
            turn = RUN_TURN
        else:
            log, turn = await self._send_prompt(run)
        began = RunStarted(run.number, turn, log.id, user, sources=(Source(turn, turn, log.id),))
        await self._store.append(run.log.id, [began])
        return began

    async def _send_prompt(self, run: _Run) -> tuple[LogInfo, int]:
        store, spec, automation = self._store, self._engine.spec, run.automation
        context = {"automation": automation.name, "scheduled": as_datetime(run.tick_ms).isoformat()}
        message = checked_message(automation.prompt, MESSAGE_ID, context, has_files=False)
        # An allowance, even one with no limits, marks the message as not written by a person.
        message = replace(
            message, allowance=replace(automation.budget, depth=spec.limits.max_depth)
        )
        thread = await store.open_log(THREAD, automation.user, run.name, agent=spec.name)
        require_agent(thread, spec.name)
        with contextlib.suppress(KeyTaken):
            events = [message, Titled(1, _title(run))]
            await store.append(thread.id, events, status=LogStatus("running", now_ms()))
        return thread, cast(Record, await store.find(thread.id, message.key())).seq

    async def _review(self, run: _Run) -> RunEnded:
        from perdure.project.recommend.review import scheduled_review

        try:
            summary = await scheduled_review(self._project, self._store, run.name)
            outcome = TurnSummary("completed", summary)
        except StoreError:
            raise
        except Exception as error:  # trying again and again might be paid for each time
            log_failure(f"finish the review {run.automation.name!r}", error)
            cause = error.cause if isinstance(error, TurnFailed) else "review_failed"
            outcome = TurnSummary("failed", f"The review failed. The cause is `{cause}`.", cause)
        owed = await self._deliver(run, outcome, "end", None)
        if outcome.cause:
            return RunEnded(run.number, "failed", outcome.cause, owed)
        return RunEnded(run.number, "completed", "", owed, outcome.text)

    async def _deliver(
        self, run: _Run, outcome: TurnSummary, mark: str, target: LogInfo | None
    ) -> tuple[tuple[str, str], ...]:
        """Queue `outcome` for each destination, and return the ids of the deliveries' logs."""
        thread = target.name if target and target.kind == THREAD else None
        data = {
            "automation": run.automation.name,
            "run": run.name,
            "scheduled": as_datetime(run.tick_ms).isoformat(),
            "status": outcome.status,
            "cause": outcome.cause or None,
            "user": target and target.owner,
            "thread": thread,
            "text": clip(outcome.text, MAX_WEBHOOK_CHARS),
        }
        kind, at = f"automation.{outcome.status}", as_datetime(now_ms()).isoformat()
        payload = json.dumps({"type": kind, "timestamp": at, "data": data}, ensure_ascii=False)
        post = f"# {_title(run)}\n\n{outcome.text}"
        owner, logs = target.owner if target else PROJECT, []
        for to in run.automation.to:
            owed = DeliveryOwed(to, payload)
            if to == SLACK:
                rated = thread if thread and outcome.status == "completed" else ""
                owed = DeliveryOwed(to, post, run.automation.channel, "", rated, MESSAGE_ID)
            name = f"{run.log.id}:{run.number}:{mark}:{to}"
            logs.append((to, (await self.outbox.enqueue(owner, name, owed, outcome.sources)).id))
        return tuple(logs)


def _title(run: _Run) -> str:
    when = f", {run.automation.schedule.local(run.tick_ms):%Y-%m-%d %H:%M}"
    return one_line(run.automation.title, MAX_CHARS - len(when)) + when

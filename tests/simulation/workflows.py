"""A run of the simulator in which workflows run too, with steps, signals, agents and a child."""

import asyncio
import contextlib
import json
from collections import Counter

from perdure import (
    NotFound,
    OutcomeUnknown,
    StepContext,
    TurnFailed,
    WorkflowContext,
    step,
    workflow,
)
from perdure.core import events as ev
from perdure.core.events import workflows as wf
from perdure.errors import PerdureError
from simulation import hooks
from simulation.ledger import require
from simulation.world import CALM_S, World


def _step(name, **options):
    async def run(label: str, context: StepContext) -> str:
        world = asyncio.get_running_loop().world
        world.note("runs", f"{name} {context.idempotency_key}")
        world.step_runs[name, context.idempotency_key] += 1
        await asyncio.sleep(world.random.random() ** 2 / 20)
        if name == "flaky" and world.strikes("tool", "step: raises"):
            raise OSError("The step's service is down.")
        return f"{label}={world.word()}"

    return step(run, name=name, **options)


STEPS = {
    "pay": _step("pay"),
    "post": _step("post", on_crash="report"),
    "read": _step("read", read_only=True),
    "flaky": _step("flaky", retries=2, backoff_s=0.02),
}
PARTS = (*STEPS, "sleep", "signal", "agent", "child")


def build(store, agent):
    @workflow(store=store)
    async def child(flow: WorkflowContext, label: str) -> str:
        await flow.sleep(0.05)
        with contextlib.suppress(OutcomeUnknown):  # after three crashes, a person has denied it
            return await flow.step(STEPS["read"], label)
        return label

    @workflow(store=store)
    async def job(flow: WorkflowContext, branches: list[list[str]]) -> list[str]:
        results = []

        async def branch(number, parts):
            for part in parts:
                # A label depends on the order in which results came, so a replay must keep that.
                label = f"{number}.{len(results)}.{flow.random.randrange(1000)}"
                try:
                    if part in STEPS:
                        result = await flow.step(STEPS[part], label)
                        require(result.startswith(f"{label}="), "P2", "a step got another's result")
                    elif part == "sleep":
                        result = await flow.sleep(0.1)
                    elif part == "signal":
                        result = await flow.wait_for(
                            "go", timeout_s=flow.random.choice((0.2, None))
                        )
                    elif part == "agent":
                        result = (await flow.run(agent, f"Answer {label}")).status
                    else:
                        result = await flow.run(child, label)
                except (OSError, OutcomeUnknown, NotFound, TurnFailed, *hooks.REFUSALS) as error:
                    result = type(error).__name__
                results.append(str(result))

        await asyncio.gather(*(branch(*numbered) for numbered in enumerate(branches)))
        return results

    return job


class WorkflowWorld(World):
    """Half of all actions are on runs. The others, erasure too, also meet the runs' threads."""

    option = " --workflows"

    def __init__(self, seed):
        super().__init__(seed)
        self.step_runs = Counter()
        self._runs = {}  # the arguments of each
        self._act_on_thread, self.people.act = self.people.act, self._act

    def _start(self, *, serving):
        process = super()._start(serving=serving)
        process.job = build(process.access, process.agent)
        return process

    async def _serve(self, process):
        async with process.job:
            await super()._serve(process)

    async def _act(self, process):
        random, job = self.random, process.job
        if self._runs and random.random() < 0.4:
            if not self.people.messages:  # so that there is one to repeat
                self.people.messages.append(("ada", "t1", "first", self.word()))
            await self._act_on_thread(process)
            return
        action = random.choice(("new", "again", "again", "signal", "decide", "cancel"))
        if not self._runs or action == "new":
            branches = [random.choices(PARTS, k=3) for _ in range(random.randint(1, 3))]
            self._runs[f"w{len(self._runs)}"] = branches
        id = [*self._runs][-1] if action == "new" else random.choice([*self._runs])
        self.counts[f"action: run: {action}"] += 1
        self.note("begins", f"{action} on the run {id}")
        if action == "signal":
            await job.signal(id, "go", self.word(), user="ada")
        elif action == "decide":
            await self._settle(job, id)
        elif action == "cancel" and random.random() < 0.5:
            await job.cancel(id, user="ada")
        else:
            await random.choice((job.run, job.start))(self._runs[id], id=id, user="ada")

    async def _settle(self, job, id):
        for pending in await job.thread(id, "ada").pending():
            if pending.kind == "signal":
                # An earlier wait may take the signal, so a later second gets a new id.
                once = f"{pending.id}-{int(self.now)}"
                await job.signal(id, "go", self.word(), user="ada", signal_id=once)
            elif pending.needs_person:
                await self.people.decide(job.thread(pending.thread, "ada"))

    async def _finish(self):
        job, deadline, wait_s = self.director.job, self.now + CALM_S, 0.02
        async with job, self.director.agent:
            while True:
                logs = await self.director.store.list_logs(kind="workflow")
                # Nobody serves the child, so it waits for its failed parent to be resumed.
                failed = tuple(f"{log.name}-" for log in logs if log.status == "failed")
                busy = [log for log in logs if log.status in ("running", "waiting")]
                busy = [log for log in busy if not log.name.startswith(failed)]
                if not busy and all(p.dead or task.done() for p, task in self._callers):
                    break
                owed = [f"{log.name} ({log.status})" for log in busy]
                require(self.now < deadline, "liveness", f"the runs {owed} go on")
                for log in await self.director.store.list_logs(kind="thread"):
                    if log.status == "waiting" and not log.parent:
                        with contextlib.suppress(PerdureError):  # somebody else came first
                            await self.people.decide(
                                self.director.agent.thread(log.name, log.owner)
                            )
                for log in busy:
                    with contextlib.suppress(PerdureError):
                        await self._settle(job, log.name)
                await asyncio.sleep(wait_s := min(1, wait_s * 1.5))
        await super()._finish()
        self._check_runs()

    def _check_runs(self):
        for (name, key), count in self.step_runs.items():
            log, number = self.ledger.logs[key.split("-")[0]], int(key.rpartition("-")[2])
            marks = sum(started.step == number for started in log.events(wf.StepStarted))
            require(count <= marks, "P1", f"{name} ran with no mark of its own")
            answers = [a for a in log.events(ev.Answered) if a.ask.startswith(f"step-{number}-")]
            approvals = sum(answer.verdict == "approve" for answer in answers)
            require(name != "pay" or count <= 1 + approvals, "P9", "pay ran again unasked")
            require(name != "post" or count == 1, "P9", "post ran twice")
        for log in (log for log in self.ledger.logs.values() if log.kind == "workflow"):
            ended = set()
            for event in log.events((wf.StepStarted, wf.StepEnded)):
                require(event.step not in ended, "P9", f"step {event.step} went on after its end")
                ended |= {event.step} if isinstance(event, wf.StepEnded) else set()
            for failed in log.events(ev.TurnFailed):
                require(failed.cause != "workflow_changed", "P2", failed.detail)
            for end in log.events(ev.TurnEnded):
                self.counts[f"run: {end.status}"] += 1
                if end.status == "completed" and log.name in self._runs:
                    whole = len(json.loads(end.value)) == 3 * len(self._runs[log.name])
                    require(whole, "P2", f"{log.name} has not done each part once")

"""The component through which the runner drives a workflow's run."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from perdure.components.contract import OutcomeUnknown
from perdure.core import workflow
from perdure.core.component import Effect, Moment, Runtime, Work
from perdure.core.event import Event, Record
from perdure.core.events import MessageReceived
from perdure.core.events import workflows as wf
from perdure.core.log import WORKFLOW
from perdure.core.machine import Plan
from perdure.core.output import TurnDriver
from perdure.core.thread import Thread
from perdure.runtime.execution import Execution
from perdure.store.contract import GONE, Store
from perdure.threads import cancellation
from perdure.workflows.runs import prevent_start
from perdure.workflows.values import decode_error

# Returns the coroutine that runs a workflow's function on the arguments in a run's message.
Main = Callable[[Execution, MessageReceived], Coroutine[Any, Any, str]]


@dataclass(slots=True)
class RunState(workflow.History):
    """A run's history, and the function's pass through it while a runner has the run."""

    execution: Execution | None = None


class WorkflowDriver(TurnDriver[RunState]):
    """Feeds a run's results to its function, and asks the workflow machine what is owed."""

    name = "workflow"
    State = RunState

    def __init__(self, main: Main) -> None:
        self._main = main

    def fold(self, state: RunState, record: Record, thread: Thread) -> None:
        state.apply(record)

    def advance(self, state: RunState, moment: Moment) -> Plan:
        if state.execution and state.execution.generation != state.generation:
            self.close(state)
        if state.execution is None:
            state.execution = Execution(state, moment.turn.at_ms, _exception)
            state.execution.start(self._main(state.execution, moment.turn.message))
        state.execution.catch_up()
        owed = workflow.plan(state, state.execution, moment)
        abandoned = [step for step in state.unfinished if step not in state.open]
        if abandoned and not any(isinstance(item, Event) for item in owed):
            return [_cancelling(state, step) for step in abandoned]
        return owed

    def between_turns(self, state: RunState, moment: Moment) -> Work:
        """Cancel the turns that an ended run still awaited. A failed run may yet need them."""
        return () if moment.thread.turn else [_cancelling(state, step) for step in state.unfinished]

    def awaits(self, state: RunState, event: Event) -> bool:
        return isinstance(event, wf.StepEnded) and event.step in state.open

    def close(self, state: RunState) -> None:
        if state.execution:
            state.execution.close()
            state.execution = None


def _cancelling(state: RunState, step: int) -> Effect:
    return Effect(f"cancel:{step}", partial(_cancel, state.unfinished[step]))


async def _cancel(awaited: wf.StepAwaits, runtime: Runtime) -> Sequence[Event]:
    store = cast(Store, runtime.logs)
    for log in await store.logs_by_id([awaited.log]):
        if log.status != GONE:
            if log.kind == WORKFLOW and not log.head:
                await prevent_start(store, log)
            await cancellation.cancel(store, log, awaited.message_id)
    return [wf.StepCancelled(awaited.step)]


def _exception(command: workflow.Command, ended: wf.StepEnded) -> Exception:
    if ended.outcome == "timeout":
        return TimeoutError(f"No signal {command.name!r} came in time.")
    if ended.outcome == "unknown":
        return OutcomeUnknown(
            f"The process stopped during the step {command.name}, which may or may not have taken "
            "effect."
        )
    return decode_error(ended.value)

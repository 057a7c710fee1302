"""Runs a workflow or a tool's program against its history, and notices if it no longer fits that.

Replaying and running live are the same thing here: the function only ever gets logged results.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, cast

from perdure.core.events import workflows as wf
from perdure.core.text import clean, clip, describe
from perdure.core.workflow import Command, Ending, History
from perdure.errors import ConfigError
from perdure.redaction import mask
from perdure.runtime.replay_loop import ReplayLoop
from perdure.system.user_code import MaskedTraceback

MAX_STEPS = 100_000
REMEDY = (
    "Nothing was run. Restore the code that the run began with, or put the change behind "
    "`if flow.patched(NAME):`, and then resume."
)

logger = logging.getLogger("perdure")


class NotStorable(ValueError):
    """A value has no JSON form, does not fit its annotation, or is too large."""


class _Awaited(NamedTuple):
    future: asyncio.Future[Any]
    decode: Callable[[str], Any]


class Execution:
    """One pass of a function through a run. It implements `Program`, which documents its state.

    Args:
        history: The run's history, which may grow between two calls of `catch_up`.
        started_ms: When the run began.
        exception_for: Returns what the function gets from a step that has ended with no value.
    """

    def __init__(
        self,
        history: History,
        started_ms: int,
        exception_for: Callable[[Command, wf.StepEnded], Exception],
    ) -> None:
        self._exception_for = exception_for
        self.commands: dict[int, Command] = {}
        self.abandoned: set[int] = set()
        self.patches: dict[str, int] = {}
        self.ending: Ending | None = None
        self.generation = history.generation
        self.now_ms = started_ms  # the time of the latest result
        self._history = history
        self._loop = ReplayLoop(lambda: self.now_ms / 1000, self.sleep)  # type: ignore[abstract]
        self._awaited: dict[int, _Awaited] = {}
        self._count = 0  # of the steps that were asked for
        self._released = 0  # how many of the history's results the function has had
        self._errors: list[int] = []  # the steps that have raised since the last was asked for
        self._is_stopped = False  # it has failed to match, or is unwinding

    def start(self, main: Coroutine[Any, Any, str]) -> None:
        """Begin `main`, which returns the JSON of the run's result."""
        self._loop.create_task(self._run(main))

    def catch_up(self) -> None:
        """Give the function each result that it has not had, and let it run after each."""
        ended = self._history.ended
        self._run_until_blocked()
        while self._released < len(ended) and not self._is_stopped:
            record = ended[self._released]
            self._released += 1
            self.now_ms = max(self.now_ms, record.at_ms)
            self._release(cast(wf.StepEnded, record.event))
            self._run_until_blocked()
        if self._count < self._history.last_started and not self._is_stopped:
            self._no_longer_asked(min(step for step in self._history.started if step > self._count))

    def close(self) -> None:
        """Unwind the function. Whatever it asks for meanwhile is neither run nor recorded."""
        self._is_stopped = True
        self._loop.unwind()

    def ask(self, command: Command, decode: Callable[[str], Any]) -> asyncio.Future[Any]:
        """Add `command` as the next step, and return the future of its result."""
        future = self._loop.create_future()
        if self._is_stopped:
            return future
        if asyncio._get_running_loop() is not self._loop:
            raise ConfigError("Only the workflow's own function can use `flow`, and a step cannot.")
        self._count = number = self._count + 1
        self._errors.clear()
        logged = self._history.started.get(number)
        if logged and (logged.kind, logged.name, logged.digest) != (
            command.kind,
            command.name,
            command.digest,
        ):
            same_name = (logged.kind, logged.name) == (command.kind, command.name)
            now = "gives it other arguments" if same_name else f"asks for {_named(command)}"
            self._stop(
                "workflow_changed",
                f"Step {number} of this run was {_named(logged)}, and the code now {now}. {REMEDY}",
            )
        elif number > MAX_STEPS:
            self._stop(
                "step_limit",
                f"A run may have {MAX_STEPS:,} steps. Split the work among child workflows.",
            )
        else:
            self.commands[number] = command._replace(step=number)
            self._awaited[number] = _Awaited(future, decode)
            future.add_done_callback(partial(self._abandon, number))
        return future

    def next_logged(self) -> wf.StepStarted | None:
        """Return the step that `ask` must give next, if the history has it already."""
        return self._history.started.get(self._count + 1)

    def sleep(self, seconds: float) -> asyncio.Future[Any]:
        """Add a sleep as the next step. In a replay, it ends when the log says."""
        return self.ask(Command(0, "sleep", seconds=seconds), lambda _: None)

    def is_patched(self, name: str) -> bool:
        """Return False if the run had passed this point before the change `name` was made."""
        upcoming = self._count + 1
        since = self._history.patches.get(name, self.patches.get(name))
        if since is None and upcoming > self._history.last_started:
            since = self.patches[name] = upcoming
        return since is not None and since <= upcoming

    def _abandon(self, step: int, _: object) -> None:
        """Note that the future of an open step is done, which means that it was cancelled."""
        if step in self.commands:
            self.abandoned.add(step)

    async def _run(self, main: Coroutine[Any, Any, str]) -> None:
        try:
            ending = Ending(await main)
        except BaseException as error:
            if self._is_stopped or isinstance(error, GeneratorExit):  # it is being collected
                return
            if self._released >= len(self._history.ended):
                logger.error("A workflow failed.\n%s", MaskedTraceback(error))
            detail = f"The workflow raised {mask(clean(clip(describe(error), 2000)))}"
            ending = Ending(detail, "workflow_raised", tuple(self._errors))
        self.ending = self.ending or ending

    def _run_until_blocked(self) -> None:
        try:
            self._loop.run_until_blocked()
        except ConfigError as error:
            self._stop("workflow_stuck", str(error))

    def _release(self, ended: wf.StepEnded) -> None:
        if (command := self.commands.pop(ended.step, None)) is None:
            return self._no_longer_asked(ended.step)
        future, decode = self._awaited.pop(ended.step)
        self.abandoned.discard(ended.step)
        if future.done():
            return None
        step = f"step {ended.step} ({_named(command)})"
        if ended.outcome == "abandoned":
            detail = f"The code now waits for {step}, which the run had given up."
            return self._stop("workflow_changed", f"{detail} {REMEDY}")
        if ended.outcome != "value":
            if command.run:
                self._errors.append(ended.step)
            return future.set_exception(self._exception_for(command, ended))
        try:
            return future.set_result(decode(ended.value))
        except NotStorable as problem:
            detail = f"The recorded result of {step} no longer fits: {problem}."
            return self._stop("workflow_changed", f"{detail} {REMEDY}")

    def _no_longer_asked(self, step: int) -> None:
        if self.ending and self.ending.cause:
            instead = f"fails before it. {self.ending.text.rstrip('.')}"
        else:
            instead = "returns before it" if self.ending else "waits for an earlier step"
        logged = _named(self._history.started[step])
        self._stop(
            "workflow_changed",
            f"Step {step} of this run was {logged}, and the code now {instead}. {REMEDY}",
        )

    def _stop(self, cause: str, detail: str) -> None:
        self._is_stopped, self.ending = True, Ending(detail, cause)


def _named(step: Command | wf.StepStarted) -> str:
    return "a sleep" if step.kind == "sleep" else f"the {step.kind} {step.name!r}"

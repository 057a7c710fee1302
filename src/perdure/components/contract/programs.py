"""Running a program as a tool call: a coroutine whose own calls are nested calls of the thread.

The program runs as a workflow's function does, in an `Execution` that gives it one logged result at
a time. After a crash or a wait it is run again from its start, and gets the results that are in the
log, so no call is repeated. Nothing of its state is stored.
"""

import asyncio
import contextlib
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import islice
from typing import Any, cast

from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core.component import Runtime, ToolRequest
from perdure.core.event import ERASED, Record, Source
from perdure.core.events import workflows as wf
from perdure.core.request import File, ToolCall
from perdure.core.text import clip
from perdure.core.tool import CallRef, NestedCalls, ToolOutcome
from perdure.core.workflow import Command, History
from perdure.runtime.execution import Execution
from perdure.store.objects import ObjectLost
from perdure.system.concurrency import in_thread
from perdure.visibility.calls import asked_call

MAX_OPEN_CALLS = 64  # a program's further calls are logged once these have returned
MAX_FILES = 10  # of those that its calls returned, the model is shown the latest
MAX_PROBLEMS = 5  # of the failed or edited calls, the model is told of the first
PAGE_RECORDS = 500

CHANGED = (
    "The program was stopped: when it was continued, it did not make the same calls as before."
)
LOST = "The program was stopped, because something that it had read or written was erased."


class NestedCallFailed(Exception):
    """A nested call gave an error result. The argument is what the model would have read."""


class ProgramContext:
    """What a program gets. Its coroutine runs in a worker thread, and may block.

    It must ask for the same calls whenever it is given the same results.

    Attributes:
        interrupt: Ends any blocking work. The program sets it, and another thread calls it.
    """

    def __init__(self, history: History, started_ms: int) -> None:
        self.interrupt: Callable[[], None] = lambda: None
        self._execution = Execution(history, started_ms, _failure)

    @property
    def now_ms(self) -> int:
        """The time of the latest result, which is the same in every run."""
        return self._execution.now_ms

    def next_logged_tool(self) -> str:
        """Return the tool of the next call if that is in the log already, or an empty name."""
        logged = self._execution.next_logged()
        return logged.name if logged else ""

    def call(self, tool: str, arguments: str) -> asyncio.Future[Any]:
        """Make a nested call with these JSON arguments, and return the future of its result.

        The result is its text, and whether that is JSON or None if that is not known. The future
        raises NestedCallFailed for an error.
        """
        command = Command(0, "call", tool, _digest(arguments), shown=lambda: arguments)
        return self._execution.ask(command, lambda value: (value[1:], _FORMS[value[0]]))


Program = Callable[[ProgramContext], Coroutine[Any, Any, ToolOutcome]]

_FORMS = {"j": True, "t": False, "?": None}  # a step's value is one of these letters, then the text
_LETTERS = {is_json: letter for letter, is_json in _FORMS.items()}


async def run_program(request: ToolRequest, program: Program) -> ToolOutcome:
    """Run `program` as far as the results of its calls let it, and return the tool's outcome.

    Call it from a tool with the traits `durable` and `calls_tools`. The program's own outcome is
    given once every call that it has made has returned, with a note on any that failed.
    """
    runtime, ref = request.runtime, request.ref
    name = f"program:{ref.ask}:{request.moment.thread.erasures}"
    return await runtime.keep_open(name, partial(_ProgramRun, ref, program)).advance(runtime)


class _ProgramRun:
    """One pass of a program through its thread's log."""

    def __init__(self, ref: CallRef, program: Program) -> None:
        self._ref, self._program = ref, program
        self._history = History()
        self._context: ProgramContext | None = None
        self._outcome: ToolOutcome | None = None
        self._lock = threading.Lock()  # a cancelled effect's thread may still be at work
        self._position = ref.reply - 1  # of the last record that was read
        self._steps: dict[int, int] = {}  # the step of each unanswered call, by its index
        self._sources = [Source(ref.reply, ref.reply)]  # all that the program knows derives from
        self._made: Counter[str] = Counter()
        self._problems: list[str] = []
        self._files: list[File] = []
        self._is_lost = self._has_started = False

    async def advance(self, runtime: Runtime) -> ToolOutcome:
        while True:
            records = await runtime.logs.read(runtime.log.id, self._position, limit=PAGE_RECORDS)
            whole = [await self._whole(runtime, record) for record in records]
            await in_thread(partial(self._catch_up, whole))
            if len(records) < PAGE_RECORDS:
                break
        execution = cast(ProgramContext, self._context)._execution
        is_over = self._is_lost or execution.ending
        if is_over and not self._steps:
            await self.aclose()
            return self._final_outcome(execution)
        logged = self._history.last_started
        new = (command for step, command in execution.commands.items() if step > logged)
        room = 0 if is_over else MAX_OPEN_CALLS - len(self._steps)
        calls = tuple(ToolCall("", one.name, one.shown()) for one in islice(new, room))
        if not (calls or self._steps):
            await self.aclose()
            return self._with_notes(ToolOutcome("The program waits for no call.", error=True))
        nested = NestedCalls(calls, len(self._history.ended), tuple(self._sources))
        return ToolOutcome("", nested=nested)

    async def aclose(self) -> None:
        def close(context: ProgramContext) -> None:
            if self._lock.locked():
                context.interrupt()
            with self._lock:
                context._execution.close()

        if self._context:
            await in_thread(partial(close, self._context))

    async def _whole(self, runtime: Runtime, record: Record) -> Record:
        """Return the record, with the whole text if it is a long nested result."""
        if type(event := record.event) is not ev.NestedCallReturned or not event.whole:
            return record
        text = ERASED
        with contextlib.suppress(ObjectLost):
            text = (await runtime.logs.get_object(event.whole)).decode()
        return replace(record, event=replace(event, text=text))

    def _catch_up(self, records: Sequence[Record]) -> None:
        with self._lock:
            if self._context is None:
                self._context = ProgramContext(self._history, records[0].at_ms)
            ended = self._history.ended
            given = len(ended)
            for record in records:
                if record.seq > self._position:
                    self._position = record.seq
                    self._apply(record)
            if not self._is_lost:
                if not self._has_started:
                    self._has_started = True
                    self._context._execution.start(self._main(self._context))
                self._context._execution.catch_up()
            ended[given:] = [_GIVEN] * (len(ended) - given)  # the program has its own copies

    async def _main(self, context: ProgramContext) -> str:
        self._outcome = await self._program(context)
        return ""

    def _apply(self, record: Record) -> None:
        """Add a record to the history, as a workflow's step, if it is about one of these calls."""
        event, history, own = record.event, self._history, Source(record.seq, record.seq)
        if type(event) is ev.NestedCallMade and event.parent == self._ref.index:
            step = self._steps[event.index] = history.last_started + 1
            started = wf.StepStarted(step, "call", event.tool, _digest(event.arguments))
            history.apply(replace(record, event=started))
            self._made[event.tool] += 1
            self._sources = [own, *(one for one in self._sources if one not in event.sources)]
            self._is_lost |= event.tool == "erased"
        elif type(event) is ev.NestedCallReturned and event.index in self._steps:
            step = self._steps.pop(event.index)
            if event.error:
                text = event.text.removeprefix("Error: ")
                ended = wf.StepEnded(step, "error", value=text)
                self._problems.append(f"{self._named(step)} failed: {clip(text, 300)}")
            else:
                ended = wf.StepEnded(step, value=_LETTERS[event.is_json] + event.text)
            history.apply(replace(record, event=ended))
            self._sources.append(own)
            self._files = [*self._files, *event.files][-MAX_FILES:]
            self._is_lost |= event.text == ERASED
        elif type(event) is ev.Answered and event.verdict == "approve" and event.arguments:
            _, index = asked_call(event.ask) or (0, -1)
            if step := self._steps.get(index, 0):
                edit = f"ran with arguments that a person gave: {clip(event.arguments, 300)}"
                self._problems.append(f"{self._named(step)} {edit}")
                self._sources.append(own)

    def _named(self, step: int) -> str:
        return f"Call {step}, of {self._history.started[step].name},"

    def _final_outcome(self, execution: Execution) -> ToolOutcome:
        ending = execution.ending
        if self._is_lost or ending is None:
            return self._with_notes(ToolOutcome(LOST, error=True))
        if self._outcome and (self._outcome.error or not ending.cause):
            return self._with_notes(self._outcome)
        text = CHANGED if ending.cause == "workflow_changed" else "The program could not be run."
        return self._with_notes(ToolOutcome(text, error=True))

    def _with_notes(self, outcome: ToolOutcome) -> ToolOutcome:
        """Add what the model must know of the calls, so that it neither repeats nor trusts them."""
        notes = self._problems[:MAX_PROBLEMS]
        if more := len(self._problems) - len(notes):
            notes.append(f"{more:,} more calls failed or were edited.")
        if self._made and (notes or outcome.error):
            counts = ", ".join(f"{count:,} of {tool}" for tool, count in self._made.items())
            notes.insert(0, f"It made these calls, and their effects stay: {counts}.")
        text = "\n".join([outcome.text, *(f"[{note}]" for note in notes)])
        return replace(outcome, text=text, files=tuple(self._files), sources=tuple(self._sources))


_GIVEN = Record(0, 0, wf.StepEnded(0))


def _digest(arguments: str) -> str:
    return hashlib.sha256(arguments.encode()).hexdigest()


def _failure(command: Command, ended: wf.StepEnded) -> Exception:
    return NestedCallFailed(ended.value)

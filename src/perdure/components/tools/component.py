"""Running the calls of a step, each to exactly one recorded result.

A call is marked before it starts. A mark with no result, and no effect in flight, is a call whose
outcome is unknown: it is rerun or reported, as its tool says. Reruns go one at a time, so that a
further crash is counted against the call that caused it.
"""

import asyncio
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import msgspec
from msgspec import Struct, field

from perdure.components.context import ContextFunction, being_stopped
from perdure.components.tools.function import FunctionTool
from perdure.components.tools.results import ToolError, describe
from perdure.components.tools.signature import BadArguments, ToolContext
from perdure.core import events as ev
from perdure.core.component import Component, Effect, Found, Moment, OwnTool, Place, Runtime, Work
from perdure.core.event import Event, Record, stored
from perdure.core.limits import Limits
from perdure.core.request import File, Stay, ToolCall
from perdure.core.text import clip
from perdure.core.thread import Thread, Turn
from perdure.errors import ConfigError, InputError
from perdure.models.attachments import Attachment, prepare
from perdure.runtime.workers import in_thread

MAX_RESULT_CHARS = 256_000_000

UNKNOWN = (
    "The process stopped while this call was running, so its outcome is unknown: it may or may "
    "not have taken effect. It was not run again. Check before you repeat it."
)
KILLER = (
    "The process died during this call {count} times, so it was not run again. Its outcome is "
    "unknown. Do not repeat it."
)

logger = logging.getLogger("perdure")


@stored("ToolStarted")
class ToolStarted(Event, frozen=True):
    reply: int
    index: int = 0


@stored("ToolInterrupted")
class ToolInterrupted(Event, frozen=True):
    """An orderly stop during a call. Its outcome is unknown, but it is not a crash."""

    reply: int
    index: int = 0


class _State(Struct):
    unanswered: dict[int, int] = field(default_factory=dict)  # marks, by each started call's index


class Tools(Component[_State]):
    name = "tools"
    State = _State

    def __init__(self, functions: Iterable[Callable[..., Any]], deps: Any) -> None:
        if callable(functions) or not isinstance(functions, Iterable):
            raise ConfigError("tools must be a list of functions, as in tools=[lookup].")
        self.tools = [FunctionTool(function) for function in functions]
        factory = (
            inspect.isroutine(deps) or inspect.isclass(deps) or isinstance(deps, functools.partial)
        )
        self._deps = deps
        self._make_deps = ContextFunction(deps, "deps") if factory else None

    def fold(self, state: _State, record: Record, thread: Thread) -> None:
        event = record.event
        if type(event) is ToolStarted:
            state.unanswered[event.index] = state.unanswered.get(event.index, 0) + 1
        elif type(event) is ToolInterrupted and state.unanswered.get(event.index):
            state.unanswered[event.index] -= 1
        elif type(event) is ev.ToolReturned:
            state.unanswered.pop(event.index, None)

    def respond(self, state: _State, moment: Moment) -> Work:
        turn = moment.turn
        if (exchange := turn.exchange) is None:
            return ()
        reply = exchange.reply
        refused: list[Event] = []
        running: list[int] = []
        unknown: list[int] = []
        fresh: list[int] = []
        for index, call in enumerate(exchange.calls):
            if exchange.results[index]:
                continue
            if _key(index) in moment.running:
                running.append(index)
            elif reason := _refusal(call, state.unanswered.get(index), moment):
                refused.append(ev.ToolReturned(reply, index, error=True, text=f"Error: {reason}"))
            else:
                (unknown if index in state.unanswered else fresh).append(index)
        if refused:
            return refused
        if unknown or any(state.unanswered.get(index, 0) > 1 for index in running):
            chosen = running or unknown[:1]
        else:
            chosen = (running + fresh)[: moment.limits.max_parallel_tools]
        return [self._effect(moment, turn, reply, i, exchange.calls[i]) for i in chosen]

    def _effect(self, moment: Moment, turn: Turn, reply: int, index: int, call: ToolCall) -> Effect:
        tool, mark = (
            cast(FunctionTool | OwnTool, moment.tools[call.name]),
            ToolStarted(reply, index),
        )
        late = False
        if isinstance(tool, OwnTool):
            run = functools.partial(_run_own, tool, moment.thread, mark, call)
        else:
            # A call that may have to wait, or fail before it starts, is marked when it does start.
            late = bool(tool.slots or (self._make_deps and tool.signature.context_names))
            run = functools.partial(self._run, tool, turn, mark, late, call, moment.limits)
        return Effect(_key(index), run, () if late else (mark,), (ToolInterrupted(reply, index),))

    async def _run(
        self,
        tool: FunctionTool,
        turn: Turn,
        mark: ToolStarted,
        late: bool,
        call: ToolCall,
        limits: Limits,
        runtime: Runtime,
    ) -> Sequence[Event]:
        text, error, files = await self._outcome(tool, turn, mark, late, call, runtime)
        if len(text) > MAX_RESULT_CHARS:
            limit = f"{len(text):,} characters, and the limit is {MAX_RESULT_CHARS:,}"
            text, error = f"The tool ran, but its result was dropped: it has {limit}.", True
        text, length, whole = f"Error: {text}" if error else text, 0, ""
        if len(text) > limits.max_inline_chars:
            whole = await runtime.logs.put_object(text.encode(), runtime.log.id)
            text, length = clip(text, limits.max_inline_chars), len(text)
        stay: Stay = "transient" if tool.transient else ""
        return [
            ev.ToolReturned(mark.reply, mark.index, error, length, text, whole, files, stay=stay)
        ]

    async def _outcome(
        self,
        tool: FunctionTool,
        turn: Turn,
        mark: ToolStarted,
        late: bool,
        call: ToolCall,
        runtime: Runtime,
    ) -> tuple[str, bool, tuple[File, ...]]:
        """The result's text, whether it is an error, and its files."""
        context = await self._context(runtime, turn, mark) if tool.signature.context_names else None
        try:
            args, kwargs = tool.signature.bind(call.arguments, context)
        except BadArguments as error:
            return _invalid(call, error), True, ()
        except Exception as error:  # from a user's own validator
            return describe(error), True, ()
        if late and not await _take_slot(tool, mark, runtime):
            return "Not run: earlier calls of this tool timed out and are still running.", True, ()
        try:
            text, attachments = await tool.invoke(args, kwargs, _idempotency_key(runtime, mark))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if being_stopped(error):
                raise
            logger.debug("The tool %s raised", call.name, exc_info=error)
            return describe(error), True, ()
        try:
            return text, False, await self._stored(attachments, runtime) if attachments else ()
        except InputError as error:
            problem = f"The tool ran, but a file that it returned cannot be used. {error}"
            return f"{problem}\n{text}", True, ()

    async def _stored(
        self, attachments: Sequence[Attachment], runtime: Runtime
    ) -> tuple[File, ...]:
        model = runtime.models(self.name)[0]
        prepared = await in_thread(lambda: prepare(attachments, model))
        return await prepared.store(runtime.logs, runtime.log.id)

    async def _context(self, runtime: Runtime, turn: Turn, mark: ToolStarted) -> ToolContext:
        log, deps = runtime.log, self._deps
        if self._make_deps:
            deps = await runtime.once("deps", functools.partial(self._make_deps, runtime, turn))
        key = _idempotency_key(runtime, mark)
        return ToolContext(key, log.name, log.owner, json.loads(turn.message.context), deps)


def _idempotency_key(runtime: Runtime, mark: ToolStarted) -> str:
    return f"{runtime.log.id}-{mark.reply}-{mark.index}"


def _key(index: int) -> str:
    return f"tool:{index}"


def _refusal(call: ToolCall, unanswered: int | None, moment: Moment) -> str:
    """Why a call must not run now, if there is a reason. `unanswered` is None if it never began."""
    tool = moment.tools.get(call.name)
    if unanswered is not None:
        if tool is None or (isinstance(tool, FunctionTool) and tool.on_crash == "report"):
            return UNKNOWN
        if unanswered >= moment.limits.max_crashes:
            return KILLER.format(count=unanswered)
    if tool is None:
        names = ", ".join(spec.name for spec in moment.thread.view.tools) or "none"
        return f"There is no tool named {clip(call.name, 200)!r}. The tools are: {names}."
    if call.unreadable:
        return f"The arguments are not a JSON object: {clip(call.unreadable, 500)}\nCall it again."
    return ""


async def _take_slot(tool: FunctionTool, mark: ToolStarted, runtime: Runtime) -> bool:
    if tool.slots and not await tool.slots.acquire(tool.timeout_s):
        return False
    try:
        await runtime.record(mark)
    except BaseException:
        if tool.slots:
            tool.slots.release()
        raise
    return True


async def _run_own(
    tool: OwnTool, thread: Thread, mark: ToolStarted, call: ToolCall, runtime: Runtime
) -> Sequence[Event]:
    given = {name: value for name, value in json.loads(call.arguments).items() if value is not None}
    try:
        arguments = msgspec.convert(given, tool.arguments, strict=False)
    except msgspec.ValidationError as error:
        found = Found(_invalid(call, error), error=True)
    else:
        found = await tool.run(runtime, thread, Place(mark.reply, mark.index), arguments)
    returned = ev.ToolReturned(
        mark.reply,
        mark.index,
        found.error,
        text=f"Error: {found.text}" if found.error else found.text,
        files=found.files,
        echo=True,
        stay="transient",
        sources=found.sources,
    )
    return [returned]


def _invalid(call: ToolCall, error: Exception) -> str:
    return f"Invalid arguments for {call.name}: {describe(ToolError(error))}. Call it again."

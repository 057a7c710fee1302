"""Runs a model's program in Monty, an interpreter in a process of its own that has no I/O.

Monty pauses whenever the program calls anything outside itself. A tool's call is passed on, the
clock is answered from the log, and all else is refused. With seeded random numbers, the same
results therefore always lead to the same calls.
"""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from zoneinfo import ZoneInfo

from perdure.components.code_mode.stubs import Stub, python_name
from perdure.components.contract import NestedCallFailed, ProgramContext, ToolOutcome
from perdure.components.contract.toolkit import clean, exact_json

if TYPE_CHECKING:
    import pydantic_monty as monty

MAX_PRINTED_CHARS = 1_000_000
MAX_ARGUMENT_CHARS = 16_000_000
PAUSES_PER_CALL = 20  # a call pauses the program twice, and so may each look at the clock


class SandboxLimits(NamedTuple):
    seconds: float
    memory_mb: int
    calls: int


class _Stopped(Exception):
    """The program may not go on. The argument tells the model why."""


class Sandbox:
    """One run of one program.

    Args:
        stubs: The tools that it may call.
        seed: Fixes its random numbers.
        timezone: The name of its local time zone, or "" for UTC.
    """

    def __init__(
        self, code: str, stubs: Sequence[Stub], limits: SandboxLimits, *, seed: str, timezone: str
    ) -> None:
        self._code, self._limits, self._seed, self._timezone = code, limits, seed, timezone
        self._stubs = {stub.name: stub for stub in stubs}
        self._printed: list[str] = []
        self._printed_chars = 0
        self._calls = 0
        self._unawaited = 0  # the number of calls that the program has not waited for
        self._settled: dict[int, monty.ExternalSettledResult] = {}  # those it has yet to be given
        self._has_news = asyncio.Event()

    async def run(self, context: ProgramContext) -> ToolOutcome:
        """Run the program to its end, and return what the model is told."""
        import pydantic_monty as monty

        try:
            text, is_error = await self._result(context), False
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            text, is_error = self._explained(error), True
        except monty.MontyCrashedError as error:
            text = self._too_slow() if error.timed_out else "The interpreter crashed."
            is_error = True
        except (monty.MontyError, _Stopped) as error:
            text, is_error = str(error), True
        lines = ["".join(self._printed).rstrip("\n"), text]
        if self._printed_chars > MAX_PRINTED_CHARS:
            lines.insert(1, f"[Only the first {MAX_PRINTED_CHARS:,} printed characters were kept.]")
        if count := self._unawaited:
            lines.append(f"[{count:,} of its calls were never awaited, and so were not made.]")
        told = "\n".join(filter(None, lines)) or "The program ended with no value and no output."
        return ToolOutcome(clean(told), error=is_error)

    async def _result(self, context: ProgramContext) -> str:
        """Return the text of the program's last expression."""
        import pydantic_monty as monty

        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": self._limits.seconds,
            "max_memory": self._limits.memory_mb << 20,
            "max_suspensions": PAUSES_PER_CALL * (self._limits.calls + 1000),
        }
        policy: monty.OSPolicy = {
            "datetime": "call_host",
            "sleep": "call_host",
            "timezone": self._timezone or "utc",
            "random_start": {"seed": self._seed},
        }
        # A shared pool would be used up by programs that wait for slow tools.
        with (
            monty.Monty(min_processes=0, max_processes=1) as pool,
            pool.checkout(limits=limits, os_policy=policy) as session,
        ):
            context.interrupt = partial(_kill, session.worker_pid)
            paused = session.feed_start(self._code, print_callback=self._print)
            while not isinstance(paused, monty.MontyComplete):
                if isinstance(paused, monty.FutureSnapshot):
                    paused = paused.resume(await self._results(set(paused.pending_call_ids)))
                elif isinstance(paused, monty.NameLookupSnapshot):
                    paused = self._look_up(paused)
                elif paused.is_os_function:
                    paused = self._answer_system(paused, context)
                else:
                    paused = paused.resume(self._call(paused, context))
            value = paused.output
        try:
            return "" if value is None else value if isinstance(value, str) else _json(value)
        except ValueError as error:
            raise _Stopped(f"The program ran, but its value has no JSON form: {error}") from None

    def _print(self, stream: str, text: str) -> None:
        if (room := MAX_PRINTED_CHARS - self._printed_chars) > 0:
            self._printed.append(text[:room])
        self._printed_chars += len(text)

    def _look_up(self, paused: "monty.NameLookupSnapshot") -> "monty.SyncSnapshot":
        """Give the program a tool that it names without calling it, as in `map(lookup, ids)`."""
        if paused.variable_name not in self._stubs:
            return paused.resume()

        def function() -> None:
            """Monty takes only its name, and pauses when the program calls it."""

        function.__name__ = paused.variable_name
        return paused.resume(value=function)

    def _answer_system(
        self, paused: "monty.FunctionSnapshot", context: ProgramContext
    ) -> "monty.SyncSnapshot":
        """Tell the time, and refuse files, the environment, sleeping and unknown modules."""
        seconds = context.now_ms / 1000
        now = datetime.fromtimestamp(seconds, ZoneInfo(self._timezone) if self._timezone else UTC)
        match paused.function_name:
            case "time.time":
                return paused.resume({"return_value": seconds})
            case "date.today":
                return paused.resume({"return_value": now.date()})
            case "datetime.now":
                zone = next(iter(paused.args), None)
                value = now.astimezone(zone) if zone else now.replace(tzinfo=None)
                return paused.resume({"return_value": value})
        return paused.resume_not_handled()

    def _call(
        self, paused: "monty.FunctionSnapshot", context: ProgramContext
    ) -> "monty.ExternalResult":
        """Pass on a call of a tool, or return the exception that the program gets for it."""
        name = str(paused.function_name)
        stub, logged = self._stubs.get(name), context.next_logged_tool()
        # A call in the log keeps its result, even if the tool has since been taken away.
        tool = logged if python_name(logged) == name else stub and stub.tool
        if not tool:
            known = ", ".join(self._stubs) or "none"
            return {"exception": NameError(f"name {name!r} is not defined. The tools are: {known}")}
        positional = dict(zip(stub.parameters if stub else (), paused.args, strict=False))
        if len(positional) < len(paused.args) or positional.keys() & paused.kwargs.keys():
            return {"exception": TypeError(f"{name}() takes keyword arguments")}
        try:
            arguments = clean(_json(positional | paused.kwargs))
            if len(arguments) > MAX_ARGUMENT_CHARS:
                raise ValueError(f"they have over {MAX_ARGUMENT_CHARS:,} characters")
            exact_json.loads(arguments)  # every reader of the log must be able to
        except ValueError as error:
            return {"exception": ValueError(f"{name}() cannot take these arguments: {error}")}
        if self._calls >= self._limits.calls:
            raise _Stopped(
                f"The program was stopped at its limit of {self._limits.calls:,} calls. Split the "
                "work among several programs."
            )
        self._calls += 1
        self._unawaited += 1
        context.call(tool, arguments).add_done_callback(partial(self._settle, paused.call_id))
        return {"future": ...}

    def _settle(self, id: int, result: asyncio.Future[tuple[str, bool | None]]) -> None:
        try:
            self._settled[id] = {"return_value": _value(*result.result())}
        except NestedCallFailed as error:
            self._settled[id] = {"exception": RuntimeError(str(error))}
        self._has_news.set()

    async def _results(self, pending: set[int]) -> dict[int, "monty.ExternalSettledResult"]:
        """Wait until any of these calls has a result, and return those that do."""
        self._unawaited = 0  # every call so far is made now
        while not (ready := [id for id in self._settled if id in pending]):
            self._has_news.clear()
            await self._has_news.wait()
        return {id: self._settled.pop(id) for id in ready}

    def _explained(self, error: "monty.MontyRuntimeError | monty.MontySyntaxError") -> str:
        """Return a traceback, with advice if a limit is the cause."""
        text, message = error.display().replace("<python-input-0>", "program"), str(error)
        if message.startswith("TimeoutError: feed time limit"):
            return self._too_slow()
        if message.startswith("MemoryError"):
            return (
                f"{text}\nA program may use {self._limits.memory_mb:,} MB. Work in smaller parts."
            )
        return text

    def _too_slow(self) -> str:
        return (
            f"TimeoutError: the program was stopped after computing for {self._limits.seconds:g} "
            "s. Look for an endless loop, or do less at once."
        )


def _json(value: Any) -> str:
    """Return a value from the program as JSON. Raises ValueError."""
    from pydantic_core import to_json

    def plain(other: Any) -> Any:
        return other.attributes if hasattr(other, "attributes") else repr(other)

    return to_json(value, inf_nan_mode="strings", fallback=plain).decode()


def _value(text: str, is_json: bool | None) -> Any:
    """Return a result as the program gets it. If its form is not known, only data is parsed."""
    if is_json or (is_json is None and text.lstrip()[:1] in ("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):  # a hook may have changed the text
            return json.loads(text)
    return text


def _kill(pid: int | None) -> None:
    if pid:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGTERM)

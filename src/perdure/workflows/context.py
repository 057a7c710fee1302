"""`WorkflowContext`, through which a workflow's function does all that must be recorded."""

import asyncio
import functools
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Generator
from datetime import datetime
from random import Random
from typing import Any, Protocol, TypeVar, overload

from perdure.agent.agent import Agent
from perdure.agent.reply import Reply
from perdure.components.tools.waiting import require_seconds
from perdure.core import exact_json
from perdure.core.workflow import Command
from perdure.errors import ConfigError
from perdure.runtime.execution import Execution
from perdure.system.clock import as_datetime
from perdure.threads.inputs import checked_id
from perdure.workflows.agent_turns import agent_command
from perdure.workflows.steps import StepFunction
from perdure.workflows.values import arguments_json, digest_of

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MAX_SHOWN_BYTES = 10_000  # of a step's arguments, in a request to rerun it


class ChildWorkflow(Protocol[T_co]):
    """A `Workflow`, as far as another that runs it needs to know it."""

    def _as_command(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Command, Callable[[str], T_co]]: ...


class WorkflowContext:
    """The first argument of a workflow's function.

    The function is run again from its start after each crash or long wait, and then gets the
    recorded results. So all its I/O, time and chance must come from here. A step starts when its
    method is called, and several can be awaited together with `asyncio.gather`.

    Attributes:
        id: The run's id.
        user: The user whose run it is.
        random: A `random.Random` that gives the same numbers in each replay.
    """

    def __init__(
        self,
        execution: Execution,
        id: str,
        user: str,
        seed: str,
        describe: Callable[[Callable[..., Any]], StepFunction],
    ) -> None:
        self.id, self.user, self.random = id, user, Random(seed)
        self._execution, self._describe = execution, describe

    @overload
    def step(
        self, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...
    def step(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        """Call `function` once, record its result, and return that in its annotated type.

        An exception is recorded too, and is raised here. `@step` sets a function's options.

        Args:
            function: A sync or async function. A sync one runs in a worker thread.
            *args: Its arguments.
            **kwargs: Its keyword arguments.
        """
        known = self._describe(function)
        call = functools.partial(function, *args, **kwargs)
        arguments = {"args": call.args, "kwargs": call.keywords}
        command = Command(
            0,
            "call",
            known.name,
            digest_of(arguments),
            on_crash=known.options.on_crash,
            run=functools.partial(known.run, call),
            shown=functools.partial(_shown, arguments),
        )
        return _Result(self._execution.ask(command, known.codec.decode))

    @overload
    def run(
        self, target: Agent[T], message: str, /, **options: Any
    ) -> Coroutine[Any, Any, Reply[T]]: ...
    @overload
    def run(
        self, target: ChildWorkflow[T], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...
    def run(self, target: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        """Take an agent's turn and return its `Reply`, or run a workflow and return its result.

        Either runs in this run's store and as its user. If it waits for a person, so does this run.
        A failure raises `TurnFailed` or `WorkflowFailed`.

        Args:
            target: An `Agent` or a `Workflow`.
            *args: The agent's message, or the workflow's arguments.
            **kwargs: The options of `Agent.run`, or the workflow's keyword arguments and `id`.
        """
        if isinstance(target, Agent):
            command, decode = agent_command(target, args, kwargs)
        elif hasattr(target, "_as_command"):
            command, decode = target._as_command(args, kwargs)
        else:
            raise ConfigError(
                "flow.run takes an Agent or a workflow. For a function, use flow.step."
            )
        return _Result(self._execution.ask(command, decode))

    def sleep(self, seconds: float) -> Coroutine[Any, Any, None]:
        """Wait for so many `seconds`. Over a minute, no process holds the run meanwhile."""
        require_seconds(seconds, "The time to sleep")
        return _Result(self._execution.sleep(seconds))

    def wait_for(self, name: str, *, timeout_s: float | None = None) -> Coroutine[Any, Any, Any]:
        """Return the data of the next signal called `name`, which may have been sent already.

        Args:
            name: The signal's name.
            timeout_s: The seconds after which this raises TimeoutError. None is no limit.
        """
        if timeout_s is not None:
            require_seconds(timeout_s, "timeout_s")
        command = Command(0, "signal", checked_id(name, "A signal's name"), seconds=timeout_s)
        return _Result(self._execution.ask(command, exact_json.loads))

    def now(self) -> datetime:
        """Return when the latest step ended, or else when the run began, in UTC."""
        return as_datetime(self._execution.now_ms)

    def uuid(self) -> uuid.UUID:
        """Return a new random UUID, which is the same in each replay."""
        return uuid.UUID(int=self.random.getrandbits(128), version=4)

    def patched(self, name: str) -> bool:
        """Return True, unless this run had passed this point before the change `name` was made.

        Put new steps under `if flow.patched("name"):`, and the old ones under `else`.
        """
        return self._execution.is_patched(checked_id(name, "A patch's name"))


class _Result(Coroutine[Any, Any, T]):
    """Awaits a step's future. A plain coroutine would not cancel that before its first turn."""

    def __init__(self, future: asyncio.Future[T]) -> None:
        self._future, self._inner = future, _result(future)

    def send(self, value: Any) -> Any:
        return self._inner.send(value)

    def throw(self, *raised: Any) -> Any:
        self._future.cancel()
        return self._inner.throw(*raised)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._inner.__await__()


async def _result(future: asyncio.Future[T]) -> T:
    return await future


def _shown(arguments: dict[str, Any]) -> str:
    text = arguments_json(arguments)
    return text.decode() if len(text) <= MAX_SHOWN_BYTES else "{}"

"""The event loop on which a workflow's function runs.

It has no I/O and no clock of its own. It runs only when it is told to, and then until every task
waits. The same results in the same order therefore give the same run, and `asyncio.gather`, task
groups and time-outs work as they do anywhere.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from perdure.errors import ConfigError

MAX_CALLBACKS = 5_000_000  # between two results. More means a loop that waits for nothing.
UNWIND_ROUNDS = 20


class _Task(asyncio.Task[Any]):
    """A task that hashes by its number, so that `asyncio.wait` gives its sets in a stable order."""

    def __init__(self, coroutine: Any, number: int, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)
        self._log_destroy_pending = False

    def __hash__(self) -> int:
        return self._number


class ReplayLoop(asyncio.AbstractEventLoop):
    """Runs a workflow's tasks from within a task of the real loop.

    Args:
        now: Returns the run's recorded time, in seconds.
        start_timer: Starts a durable sleep of so many seconds, and returns its future.
    """

    def __init__(
        self, now: Callable[[], float], start_timer: Callable[[float], asyncio.Future[Any]]
    ) -> None:
        self._now, self._start_timer = now, start_timer
        self._ready: deque[asyncio.Handle] = deque()
        self._tasks: set[_Task] = set()
        self._task_count = 0
        self._timers: dict[int, asyncio.Future[Any]] = {}  # by the id of each one's handle

    def run_until_blocked(self) -> None:
        """Run callbacks until none is ready."""
        if not self._ready:
            return
        real_loop = asyncio._get_running_loop()
        real_task = asyncio.current_task(real_loop) if real_loop else None
        if real_loop and real_task:
            asyncio._leave_task(real_loop, real_task)
        asyncio._set_running_loop(self)
        try:
            for _ in range(MAX_CALLBACKS):
                if not self._ready:
                    return
                if not (handle := self._ready.popleft()).cancelled():
                    handle._run()
            raise ConfigError(
                "The workflow loops without waiting for a step. Use flow.sleep in that loop."
            )
        finally:
            asyncio._set_running_loop(real_loop)
            if real_loop and real_task:
                asyncio._enter_task(real_loop, real_task)

    def unwind(self) -> None:
        """Cancel every task, so that its `finally` blocks run now and not when it is collected."""
        for _ in range(UNWIND_ROUNDS):
            for task in sorted(self._tasks, key=hash):
                task.cancel()
            self.run_until_blocked()

    # The part of the event loop's interface that tasks, futures and time-outs use

    def call_soon(  # type: ignore[override]
        self,
        callback: Callable[..., object],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> asyncio.Handle:
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_later(  # type: ignore[override]
        self,
        delay: float,
        callback: Callable[..., object],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(self.time() + delay, callback, args, self, context)

        def fire(_: object) -> None:
            if self._timers.pop(id(handle), None):
                self._ready.append(handle)

        self._timers[id(handle)] = timer = self._start_timer(max(0, delay))
        timer.add_done_callback(fire)
        return handle

    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if timer := self._timers.pop(id(handle), None):
            timer.cancel()

    def time(self) -> float:
        return self._now()

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Coroutine[Any, Any, Any], **options: Any) -> asyncio.Task[Any]:  # type: ignore[override]
        self._task_count += 1
        given = {name: options[name] for name in ("name", "context") if options.get(name)}
        self._tasks.add(task := _Task(coro, self._task_count, loop=self, **given))
        task.add_done_callback(self._tasks.discard)
        return task

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Ignore an exception that no task has retrieved. Each replay would report it again."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(
            "A workflow's own code is replayed, so it cannot do I/O or use threads. Move that into "
            "a function, and call it with `await flow.step(function)`. For an agent's turn, use "
            "`await flow.run(agent, message)`."
        )

    run_in_executor = call_soon_threadsafe = add_reader = add_writer = _refuse  # type: ignore[assignment]
    getaddrinfo = create_connection = sock_connect = subprocess_exec = subprocess_shell = _refuse

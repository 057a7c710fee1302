"""Threads for blocking calls.

The standard pools have a fixed size and are joined at exit, so one tool that never returns would
starve the others and keep the process alive. These grow as needed and are daemons.
"""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from perdure.system.user_code import ExitAttempted

IDLE_S = 30.0

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[Callable[[], None]], None]]

# The inboxes of idle threads. Threads belong to the process, so every event loop shares these.
_idle: list[_Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_thread(
    function: Callable[[], T], on_return: Callable[[], None] = lambda: None
) -> asyncio.Future[T]:
    """Call `function` in a worker thread, with the caller's context variables.

    The function runs to its end even if the future is cancelled. `on_return` is called in that
    thread once the function has returned or raised.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[T] = loop.create_future()

    def call(become_idle: Callable[[], None]) -> None:
        value, error = None, None
        try:
            value = context.run(function)
        except StopIteration as raised:  # a future cannot carry it
            error = RuntimeError(f"StopIteration: {raised}")
        except GeneratorExit as raised:  # it would close the coroutines that wait for the future
            error = ExitAttempted(raised)
            error.__cause__ = raised
        except BaseException as raised:
            error = raised  # type: ignore[assignment]
        on_return()
        become_idle()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(resolve_future, future, value, error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_work, args=(inbox,), name="perdure-worker", daemon=True).start()
    inbox.put(call)
    return future


def resolve_future(future: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    """Give `future` its value or its error, on its own event loop, unless it was cancelled."""
    if future.cancelled():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


def _work(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=IDLE_S)(lambda: _idle.append(inbox))
        except queue.Empty:
            with contextlib.suppress(ValueError):  # the inbox was just taken for a new call
                _idle.remove(inbox)
                return


def wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    """Set an event from another thread, unless its loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(event.set)

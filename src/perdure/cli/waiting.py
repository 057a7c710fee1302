"""Tells a person what a thread or a run waits for, and which command continues it."""

import contextlib

from perdure.cli.output import command_line, given_option
from perdure.client.pending import Pending, pending_items
from perdure.client.runs import is_internal
from perdure.core import events as ev
from perdure.core.log import THREAD, WORKFLOW, LogInfo
from perdure.errors import NotFound
from perdure.store.contract import Store
from perdure.store.location import project_root
from perdure.threads import answers

WAITING = 3  # the exit status of a turn or a run that waits


def resume_turn_command(thread: str, user: str | None) -> str:
    """Return the command that continues a thread. Outside a project, it must name the agent."""
    agent = given_option("agent") or (None if project_root() else "MODULE:NAME")
    return command_line("resume", thread, user, *(["--agent", agent] if agent else []))


def resume_run_command(id: str, user: str | None) -> str:
    """Return the command that continues a workflow's run."""
    return command_line("workflows resume MODULE:NAME", id, user)


async def how_to_continue(store: Store, log: LogInfo, user: str | None) -> str:
    """Return a sentence with the command that continues `log`, or the run or turn that awaits it.

    Call it before the decision is recorded, since the wait may be over at once.
    """
    asks = await _asks(store, log.owner)
    awaiting = [other for other, ask in asks if ask.origin and ask.origin.log == log.id]
    outermost = min(awaiting, key=lambda other: other.created_ms, default=log)
    if outermost.kind == WORKFLOW:
        return f"`{resume_run_command(outermost.name, user)}` continues the run."
    return f"`{resume_turn_command(outermost.name, user)}` continues the turn."


async def other_waits(store: Store, owner: str | None) -> list[Pending]:
    """Return the signals, results and times that are awaited, which no person decides."""
    return [
        item
        for log, ask in await _asks(store, owner)
        if not (ask.needs_person or ask.awaits)
        for item in pending_items([ask], log)
    ]


async def _asks(store: Store, owner: str | None) -> list[tuple[LogInfo, ev.Asked]]:
    """Return all that one user's threads and runs wait for, or with None, every user's."""
    found = []
    for kind in (THREAD, WORKFLOW):
        for log in await store.busy_logs(kind, owner):
            if not (log.parent or is_internal(log)):
                with contextlib.suppress(NotFound):  # it was erased meanwhile
                    found += [(log, ask) for ask in await answers.pending(store, log)]
    return found

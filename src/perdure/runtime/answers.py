"""Answering a parked turn. This needs the store, and not the agent."""

from collections.abc import Callable

from perdure.core import events as ev
from perdure.core.log import LogInfo
from perdure.errors import InputError, NotFound
from perdure.runtime.folds import read_thread
from perdure.runtime.turns import post
from perdure.store.contract import Store


async def pending(store: Store, log: LogInfo) -> list[ev.Asked]:
    thread = await read_thread(store, log.id)
    return thread.active.pending() if thread.active else []


async def answer(
    store: Store, log: LogInfo, ask: str | None, make: Callable[[str], ev.Answered]
) -> None:
    """Answer `ask`, or the only thing pending. The same answer again is no error."""
    if ask is not None and (earlier := await store.find(log.id, make(ask).key())):
        if earlier.event == make(ask):
            return
        raise InputError(f"{ask!r} was already answered differently, and the first answer stands.")
    ids = [asked.ask for asked in await pending(store, log)]
    if ask is None and len(ids) > 1:
        raise InputError(f"Several things are pending. Name one of: {', '.join(ids)}.")
    if not ids or ask not in (None, *ids):
        waiting = f"only for {', '.join(ids)}" if ids else "for nothing"
        raise NotFound(f"Thread {log.name!r} is waiting {waiting}. Check the thread and the id.")
    if await post(store, log.id, make(ask or ids[0])) is None:
        await answer(store, log, ask or ids[0], make)  # another answer got there first

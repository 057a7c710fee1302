"""Giving a deferred tool call its result. This needs the store, and not the agent."""

import contextlib
from typing import cast

from perdure.core import events as ev
from perdure.core.event import Event
from perdure.core.log import HeadMoved, KeyTaken, LogInfo
from perdure.core.thread import Thread
from perdure.core.tool import CallRef
from perdure.errors import Conflict, NotFound
from perdure.runtime.folds import read_thread
from perdure.store.contract import LogStatus, Store
from perdure.system.clock import now_ms


async def complete(store: Store, log: LogInfo, id: str, text: str, *, error: bool) -> bool:
    """Record the result of the call `id`. Return False if it had one already, which then stands."""
    while True:
        thread = await read_thread(store, log.id)
        for asked in thread.pending():
            if asked.origin and asked.kind == "result" and id in (asked.ask, asked.origin.ask):
                origin = await store.get_log(asked.origin.log)
                return await complete(store, origin, asked.origin.ask, text, error=error)
        if not (call := CallRef.from_ask(id)):
            raise NotFound(f"{id[:80]!r} is not a call's id. Use the tool's ToolContext.id.")
        result = ev.CallCompleted(call.reply, call.index, error, text)
        earlier = await store.find(log.id, result.key())
        if earlier and not cast(ev.CallCompleted, earlier.event).timed_out:
            return False
        events = await _events(store, log, thread, result)
        with contextlib.suppress(HeadMoved, KeyTaken):
            status = LogStatus("running", now_ms())
            await store.append(log.id, events, expected_head=thread.head, status=status)
            return True


async def _events(
    store: Store, log: LogInfo, thread: Thread, result: ev.CallCompleted
) -> list[Event]:
    """Return the events that record `result`, or raise if its call does not wait for one."""
    call = CallRef(result.reply, result.index)
    too_late = Conflict(
        f"The call {call.ask!r} has timed out, ended or been cancelled, so the result was not kept."
    )
    if record := await store.find(log.id, ev.CallDetached(call.reply, call.index).key()):
        detached = cast(ev.CallDetached, record.event)
        if 0 < detached.expires_ms <= now_ms() or thread.is_superseded(record.seq):
            raise too_late
        return [result, detached.message(result, record.seq)]
    if await store.find(log.id, ev.ToolReturned(call.reply, call.index).key()):
        raise too_late
    exchange = thread.turn.exchange if thread.turn else None
    if not (exchange and exchange.reply == call.reply and call.index < len(exchange.calls)):
        raise NotFound(f"Thread {log.name!r} has no open call {call.ask!r}. Check the id.")
    for id, ask in thread.open_turn().asks.items():
        asked = ask.asked
        if f"{id}-".startswith(f"{call.ask}-"):
            if asked.kind == "result" and 0 < asked.expires_ms <= now_ms():
                raise too_late
            if asked.kind in ("approval", "question") and ask.answer is None:
                raise Conflict(f"The call {call.ask!r} waits for a person, and has not started.")
    return [result]

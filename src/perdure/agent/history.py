"""A thread as people read it: everything that was said, whatever the model can still see."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from perdure.agent.stream import ToolCalled
from perdure.core import events as ev
from perdure.core.log import THREAD, LogInfo
from perdure.core.request import ToolCall
from perdure.errors import NotFound
from perdure.store.contract import Store


@dataclass(frozen=True, slots=True)
class Message:
    """One item of a thread's history. `seq` is its position in the log."""

    seq: int
    at: datetime
    role: Literal["user", "assistant", "tool"]
    text: str
    message_id: str | None = None  # of a user's message
    calls: tuple[ToolCalled, ...] = ()  # of an assistant's
    call_id: str | None = None  # of a tool's result
    error: bool = False
    attachments: tuple[str, ...] = ()  # their names


def moment(at_ms: int) -> datetime:
    return datetime.fromtimestamp(at_ms / 1000, UTC)


def _names(event: ev.MessageReceived | ev.ToolReturned) -> tuple[str, ...]:
    return tuple(file.name for file in event.files)


async def find_thread(store: Store, user: str, thread: str) -> LogInfo:
    log = await store.find_log(THREAD, user, thread)
    if log is None or not log.head:
        raise NotFound(
            f"User {user!r} has no thread {thread!r} in {store.location}. `perdure threads` lists "
            "those there are."
        )
    return log


async def read_history(store: Store, log: LogInfo) -> list[Message]:
    history: list[Message] = []
    queued: dict[int, Message] = {}
    calls: tuple[ToolCall, ...] = ()
    async for record in store.scan(log.id):
        seq, at = record.seq, moment(record.at_ms)
        match event := record.event:
            case ev.MessageReceived():
                queued[seq] = Message(
                    seq, at, "user", event.text, event.id, attachments=_names(event)
                )
            case ev.TurnStarted():
                history.append(queued.pop(event.turn))
            case ev.ModelReplied(call=""):
                calls = event.calls
                made = tuple(ToolCalled(c.id, c.name, json.loads(c.arguments)) for c in calls)
                history.append(Message(seq, at, "assistant", event.text, calls=made))
            case ev.ToolReturned():
                text = (await store.get_object(event.whole)).decode() if event.whole else event.text
                call_id = calls[event.index].id if calls else None
                history.append(
                    Message(
                        seq,
                        at,
                        "tool",
                        text,
                        call_id=call_id,
                        error=event.error,
                        attachments=_names(event),
                    )
                )
    return [*history, *queued.values()]

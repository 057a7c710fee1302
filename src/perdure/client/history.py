"""Reading a thread's history: every message, whether or not the model can still see it.

An answer that was rejected, or that still waits for its check, is left out unless it is asked for.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core import exact_json
from perdure.core.event import Record, Unknown
from perdure.core.log import THREAD, WORKFLOW, LogInfo
from perdure.core.request import ToolCall
from perdure.errors import InputError, NotFound
from perdure.runtime.folds import read_thread
from perdure.store.contract import Store
from perdure.system.clock import as_datetime
from perdure.visibility.calls import asked_call, edited_arguments, outcome_of
from perdure.visibility.viewer import scan_shown, superseded_in

NO_ID = "\t"  # begins the id of a message that came with none. No caller's id can hold a tab

REMEMBER_AGENT = "perdure:remember"  # owns the logs in which `remember` does its work

_BAD_START = "That cursor is not from this thread. Pass the last page's `next`."
_Edits = dict[tuple[int, int], dict[str, Any]]  # arguments, by a reply's position and an index


@dataclass(frozen=True, slots=True)
class ToolCalled:
    """The model asked for a call. Its result follows under the same `id`."""

    id: str
    tool: str
    arguments: dict[str, Any]
    parent: str | None = None
    """In a stream, the id of the `run_code` call whose program made this one."""


@dataclass(frozen=True, slots=True)
class Message:
    """One item of a thread's history. `seq` is its position in the log.

    A call that a person approved with other arguments has those, since they are what ran.
    """

    seq: int
    at: datetime
    role: Literal["user", "assistant", "tool", "system"]
    text: str
    message_id: str | None = None  # of a user's message, or of one imported with an id
    calls: tuple[ToolCalled, ...] = ()  # that an assistant's message makes
    call_id: str | None = None  # of a tool's result
    error: bool = False  # a failed call, or a reply that a cancel cut short
    attachments: tuple[str, ...] = ()  # their names
    name: str | None = None  # of an imported message's speaker
    superseded: bool = False  # by an edit
    outcome: ev.Outcome = ""  # why a call has an error result although its tool did not fail
    rejected: bool = False  # an answer that has not passed its check, given only on request


class TranscriptItem(NamedTuple):
    """A message of any role, with its position in the log."""

    seq: int
    message: ev.MessageImported
    call_id: str | None = None
    outcome: ev.Outcome = ""
    is_start: bool = False  # reading the log from `seq` on gives this item and all that follow


class PageStart(NamedTuple):
    """A place in a thread's history: `skip` messages after the one at position `seq`."""

    seq: int = 0
    skip: int = 0


async def find_thread(store: Store, user: str, thread: str) -> LogInfo:
    """Return the log of a user's thread, or raise NotFound."""
    log = await store.find_log(THREAD, user, thread)
    if log is None or not log.head:
        raise NotFound(
            f"User {user!r} has no thread {thread!r} in {store.location}. `perdure threads` lists "
            "those there are. For another user's, give --user, or user= in Python."
        )
    return log


async def find_thread_or_run(store: Store, user: str, id: str) -> LogInfo:
    """Return the log of a user's thread, or else of their workflow run with this id."""
    run = await store.find_log(WORKFLOW, user, id)
    if run and run.head and not await store.find_log(THREAD, user, id):
        return run
    return await find_thread(store, user, id)


async def read_history(
    store: Store,
    log: LogInfo,
    *,
    superseded: bool = False,
    rejected: bool = False,
    end_user: bool = False,
) -> list[Message]:
    """Return a thread's messages. With `end_user`, leave out what only operators may see."""
    thread = await read_thread(store, log.id)
    edits: _Edits = {}
    items = [item async for item in transcript(store, log, end_user=end_user, edits=edits)]
    shown = {item.seq for item in items}
    if rejected and not end_user:
        items = [item async for item in _messages(store, store.scan(log.id), None)]
    return [
        _as_message(
            item,
            edits,
            superseded=thread.is_superseded(item.seq),
            rejected=item.message.role == "assistant"
            and item.seq <= thread.head
            and item.seq not in shown,
        )
        for item in items
        if superseded or not thread.is_superseded(item.seq)
    ]


async def read_page(
    store: Store, log: LogInfo, start: PageStart, limit: int, *, superseded: bool, end_user: bool
) -> tuple[list[Message], PageStart | None]:
    """Return up to `limit` of the messages that `read_history` gives, and where the next starts.

    It reads little more of the log than the page. Raises InputError if no page can have that start.
    """
    if start.seq > log.head:
        raise InputError(_BAD_START)
    is_superseded, after = await superseded_in(store, log.id), max(0, start.seq - 1)
    records = scan_shown(store, log.id, end_user=end_user, after=after, first_page=4 * limit + 8)
    edits: _Edits = {}
    page: list[TranscriptItem] = []
    place, to_skip, following = PageStart(start.seq, 0), start.skip, None
    async with aclosing(records), aclosing(_messages(store, records, edits)) as items:
        try:
            async for item in items:
                if item.is_start:
                    place = PageStart(item.seq, 0)
                if to_skip:
                    to_skip -= 1
                elif superseded or not is_superseded(item.seq):
                    if len(page) == limit:
                        following = place
                        break
                    page.append(item)
                place = PageStart(place.seq, place.skip + 1)
        except LookupError:  # a result or a turn came before its call or its message
            if not start.seq:
                raise
            raise InputError(_BAD_START) from None
    return [
        _as_message(item, edits, superseded=is_superseded(item.seq)) for item in page
    ], following


def _as_message(
    item: TranscriptItem, edits: _Edits, *, superseded: bool, rejected: bool = False
) -> Message:
    seq, message = item.seq, item.message
    return Message(
        seq=seq,
        at=as_datetime(message.said_ms or 0),
        role=message.role,
        text=message.text,
        message_id=given_id(message),
        calls=tuple(
            ToolCalled(
                call.id, call.name, edits.get((seq, index), exact_json.loads(call.arguments))
            )
            for index, call in enumerate(message.calls)
        ),
        call_id=item.call_id,
        error=message.error,
        attachments=tuple(file.name for file in message.files),
        name=message.name or None,
        superseded=superseded,
        outcome=item.outcome,
        rejected=rejected,
    )


def given_id(message: ev.MessageImported) -> str | None:
    """Return the id that the message's sender gave it, or None."""
    return None if message.id.startswith(NO_ID) else message.id


def as_message_event(record: Record) -> ev.MessageImported | None:
    """Return a message of any role as a MessageImported event, or None for any other record.

    A long tool result is still clipped.
    """
    message = partial(ev.MessageImported, said_ms=record.at_ms)
    match event := record.event:
        case ev.MessageImported():
            return replace(event, said_ms=record.at_ms) if event.said_ms is None else event
        case ev.MessageReceived():
            return message(event.id, "user", text=event.text, files=event.files)
        case ev.ModelReplied(call=ev.MAIN_CALL):
            count = event.call_count
            return message(NO_ID, "assistant", call_count=count, text=event.text, calls=event.calls)
        case ev.NestedCallReturned():  # it answers a program, and is no message
            return None
        case ev.ToolReturned():
            return message(NO_ID, "tool", error=event.error, text=event.text, files=event.files)
    return None


def transcript(
    store: Store, log: LogInfo, *, end_user: bool = False, edits: _Edits | None = None
) -> AsyncGenerator[TranscriptItem]:
    """Yield every message in full.

    Results come in the order of their calls, and queued messages come last. Calls have the
    arguments that the model gave. `edits` is filled with the arguments that people approved in
    their place.
    """
    return _messages(store, scan_shown(store, log.id, end_user=end_user), edits)


async def _messages(
    store: Store, records: AsyncIterator[Record], edits: _Edits | None
) -> AsyncGenerator[TranscriptItem]:
    queued: dict[int, TranscriptItem] = {}
    calls: tuple[ToolCall, ...] = ()
    results: dict[int, TranscriptItem] = {}
    interrupted: TranscriptItem | None = None
    last_seq = 0  # the highest so far. A checked answer comes after records that follow it
    async for record in records:
        seq, event, message = record.seq, record.event, as_message_event(record)
        last_seq = max(last_seq, seq)
        if message and message.role == "tool":
            index = event.index if isinstance(event, ev.ToolReturned) else len(results)
            if isinstance(event, ev.ToolReturned) and event.whole:
                message = replace(message, text=(await store.get_object(event.whole)).decode())
            outcome = outcome_of(event) if isinstance(event, ev.ToolReturned) else ""
            results[index] = TranscriptItem(seq, message, calls[index].id, outcome)
        elif isinstance(event, ev.Answered) and edits is not None:
            if (call := asked_call(event.ask)) and (given := edited_arguments(event)) is not None:
                edits[call] = given
        elif message and isinstance(event, ev.MessageReceived):
            queued[seq] = TranscriptItem(seq, message)
        elif isinstance(event, ev.Forked):
            queued.clear()
        elif isinstance(event, ev.ModelInterrupted) and event.partial:
            cut = ev.MessageImported(
                NO_ID, "assistant", record.at_ms, error=True, text=event.partial
            )
            interrupted = TranscriptItem(seq, cut)
        elif message or isinstance(event, ev.TurnStarted | ev.TurnJoined | ev.TurnEnded):
            for index in sorted(results):
                yield results.pop(index)
            if message:
                erased = (
                    ToolCall(f"erased_{seq}_{n}", "erased") for n in range(message.call_count)
                )
                calls = message.calls or tuple(erased)
                is_start = not queued and seq == last_seq
                yield TranscriptItem(seq, replace(message, calls=calls), is_start=is_start)
            elif isinstance(event, ev.TurnStarted):
                yield queued.pop(event.turn)
            elif isinstance(event, ev.TurnJoined):
                yield queued.pop(event.message)
            elif interrupted and interrupted.seq == getattr(event, "answer", 0):
                yield interrupted
    for item in (*(results[index] for index in sorted(results)), *queued.values()):
        yield item


def event_row(record: Record) -> dict[str, Any]:
    """Return a record as a JSON object."""
    event = record.event
    unknown = isinstance(event, Unknown) and (event.name, msgspec.json.decode(event.data))
    name, fields = unknown or (event.type, event)
    header = {"seq": record.seq, "type": name, "at": msgspec.to_builtins(as_datetime(record.at_ms))}
    return header | {k: v for k, v in msgspec.to_builtins(fields).items() if k not in header}

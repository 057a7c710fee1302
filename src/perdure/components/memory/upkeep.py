"""The changes that a person makes to their memories. Each is one append, and can be undone."""

from collections.abc import Callable, Sequence
from typing import get_args

from msgspec.structs import replace

from perdure.components.contract import Event, Logs, Source
from perdure.components.contract.toolkit import dates, local_day, now_ms, one_line, span_ms
from perdure.components.memory.admission import MAX_MEMORY_CHARS, new_id
from perdure.components.memory.events import (
    MemoryChanged,
    MemoryKind,
    MemorySwitched,
    MemoryWritten,
)
from perdure.components.memory.memory_index import (
    IN_FORCE,
    UNDECIDED,
    MemoryIndex,
    MemoryRecord,
    Wording,
    duplicate_key,
    normalise,
    open_memories,
    read_memories,
)
from perdure.errors import Conflict, InputError, NotFound


def find(index: MemoryIndex, id: object) -> MemoryRecord:
    """Return the memory with this id, or raise NotFound."""
    if not isinstance(id, str) or id not in index.items:
        raise NotFound(
            f"The memory {id!r} was not found for user {index.owner!r}. "
            "`perdure memory list --all` shows their ids."
        )
    return index.items[id]


async def add(
    logs: Logs,
    user: str,
    text: str,
    kind: MemoryKind,
    *,
    said_ms: int = 0,
    ends_ms: int = 0,
    metadata: str = "",
) -> MemoryRecord:
    """Add a memory. If the same text exists, return that memory, accepting it if pending."""
    text, index, id = _checked(text, kind), await open_memories(logs, user), ""

    def decide(index: MemoryIndex) -> Sequence[Event]:
        nonlocal id
        if known := index.by_duplicate_key.get(duplicate_key(text)):
            id = known.id
            if known.has_ended(now_ms()) and known.wording.ends_ms != ends_ms:  # it holds again
                wording = known.wording._replace(ends_ms=ends_ms)
                return _reworded(known, wording)
            return _accept(index, known) if known.status == "pending" else []
        id = new_id(index)
        written = MemoryWritten(id, kind, text, "", ends_ms, metadata)
        return [written, MemoryChanged(id, "added", said_ms=said_ms)]

    index = await index.change(logs, decide)
    return find(index, id)  # another writer may have changed it since


async def edit(
    logs: Logs,
    user: str,
    id: str,
    text: str | None,
    kind: MemoryKind | None,
    metadata: str | None = None,
) -> MemoryRecord:
    """Change a memory's text, kind or metadata. An argument that is None stays as it was."""

    def decide(index: MemoryIndex, item: MemoryRecord) -> Sequence[Event]:
        _require(item, (*IN_FORCE, "pending"), "edited")
        old = item.wording
        new = old._replace(
            kind=kind or old.kind, metadata=old.metadata if metadata is None else metadata
        )
        new = new._replace(text=_checked(old.text if text is None else text, new.kind))
        if new.text != old.text:  # its topics and its end came from the old words
            today = local_day(now_ms(), "")
            last = dates.last_day(new.text, today)
            new = new._replace(topics="", ends_ms=span_ms(last, last, "").stop if last else 0)
            if last == dates.last_day(old.text, today):
                new = new._replace(ends_ms=old.ends_ms)
        if new == old:
            return []
        _require_unique(index, new.text, item)
        return _reworded(item, new)

    return await _change(logs, user, id, decide)


async def delete(logs: Logs, user: str, id: str) -> MemoryRecord:
    """Take a memory out of force. Its history is kept, so this can be undone."""

    def decide(index: MemoryIndex, item: MemoryRecord) -> Sequence[Event]:
        _require(item, (*IN_FORCE, "pending", "deleted"), "deleted")
        return [] if item.status == "deleted" else [MemoryChanged(id, "deleted")]

    return await _change(logs, user, id, decide)


async def review(logs: Logs, user: str, id: str, *, accept: bool) -> MemoryRecord:
    """Accept or reject a proposed memory, or a proposed withdrawal."""

    def decide(index: MemoryIndex, item: MemoryRecord) -> Sequence[Event]:
        _require(item, UNDECIDED, "reviewed")
        return _accept(index, item) if accept else [MemoryChanged(id, "rejected")]

    return await _change(logs, user, id, decide)


async def undo(logs: Logs, user: str, id: str | None, changes: int | None = None) -> MemoryRecord:
    """Take back a memory's latest change, or with no id, the latest change to any.

    `changes` is how many changes the caller has seen it have. If it has had more, this raises
    Conflict, so an undo that is sent twice does not take back two.
    """

    def decide(index: MemoryIndex, item: MemoryRecord) -> Sequence[Event]:
        if changes not in (None, len(item.changes)):
            raise Conflict(f"The memory {_named(item)} has changed since, so nothing was undone.")
        return _undo(index, item)

    if id is None:
        changed = [
            (i.latest.seq, i.id)
            for i in (await read_memories(logs, user)).items.values()
            if i.latest
        ]
        if not changed:
            raise NotFound(f"User {user!r} has no change to undo.")
        id = max(changed)[1]
    return await _change(logs, user, id, decide)


async def restore(logs: Logs, user: str, id: str) -> MemoryRecord:
    """Bring back a memory that is out of force. One that is in force or pending stays as it is."""

    def decide(index: MemoryIndex, item: MemoryRecord) -> Sequence[Event]:
        if item.status in (*IN_FORCE, "pending"):
            return []
        if item.status not in ("undone", "rejected"):
            return _undo(index, item)
        _require_unique(index, item.wording.text, item)
        # It replaces again what it replaced at first, or the two would contradict each other.
        old = index.items.get(item.changes[0].event.other)
        if old is None or old.status not in IN_FORCE:
            return [MemoryChanged(id, "added")]
        return [MemoryChanged(id, "added", old.id), MemoryChanged(old.id, "superseded", id)]

    return await _change(logs, user, id, decide)


async def switch(logs: Logs, user: str, on: bool) -> None:
    """Turn memory on or off for a user."""
    index = await open_memories(logs, user)
    await index.change(logs, lambda current: [] if current.on == on else [MemorySwitched(on)])


async def _change(
    logs: Logs, user: str, id: str, decide: Callable[[MemoryIndex, MemoryRecord], Sequence[Event]]
) -> MemoryRecord:
    index = await read_memories(logs, user)
    find(index, id)  # raises if there is no such memory
    index = await index.change(logs, lambda current: decide(current, find(current, id)))
    return find(index, id)


def _reworded(item: MemoryRecord, wording: Wording) -> list[Event]:
    edited = Source(item.wording.seq, item.wording.seq)
    return [replace(wording.written(item.id), sources=(edited,)), MemoryChanged(item.id, "edited")]


def _accept(index: MemoryIndex, item: MemoryRecord) -> list[Event]:
    old = index.items.get(item.supersedes) if item.status == "pending" else None
    if old is not None:
        old = index.successor(old)
    if old is None:
        return [MemoryChanged(item.id, "accepted")]
    return [
        MemoryChanged(item.id, "accepted", old.id),
        MemoryChanged(old.id, "superseded", item.id),
    ]


def _undo(index: MemoryIndex, item: MemoryRecord) -> Sequence[Event]:
    if item.latest is None:
        raise InputError(
            f"The memory {_named(item)} has no change left to undo. Add it again instead."
        )
    event, affected = item.latest.event, [item]
    # A replacement changed two memories, and is undone for both or not at all.
    other = index.items.get(event.other)
    # An edit may have taken back the other memory's half already.
    is_paired = other and any(state.by and state.by.event.other == item.id for state in other.stack)
    if other and is_paired and event.action in ("added", "accepted", "superseded"):
        if not (other.latest and other.latest.event.other == item.id):
            raise InputError(
                f"The memory {_named(other)}, which replaced {_named(item)}, has changed since. "
                "Undo that first."
            )
        affected.append(other)
    for each in affected:
        if (before := each.stack[-2]).status in (*IN_FORCE, "pending"):
            _require_unique(index, before.wording.text, *affected)
    events = [MemoryChanged(each.id, "undone") for each in affected]
    if event.by_edit and item.stack[-2].status in IN_FORCE and (old := _brought_back(index, item)):
        events.append(MemoryChanged(old.id, "superseded", item.id))
    return events


def _brought_back(index: MemoryIndex, item: MemoryRecord) -> MemoryRecord | None:
    """Return the memory that came back when an edit withdrew `item`, if it is still in force."""
    for old in index.chain(item, lambda each: each.supersedes):
        if not (old.latest and old.latest.event.by_edit):
            return old if old.status in IN_FORCE else None
    return None


def _checked(text: object, kind: object) -> str:
    if kind not in get_args(MemoryKind):
        raise InputError(f"A memory's kind is 'rule' or 'fact', not {kind!r}.")
    normal = normalise(text) if isinstance(text, str) else ""
    if not 0 < len(normal) <= MAX_MEMORY_CHARS:
        raise InputError(
            f"A memory is text of 1 to {MAX_MEMORY_CHARS:,} characters; this has {len(normal):,}."
        )
    return normal


def _require(item: MemoryRecord, statuses: Sequence[str], verb: str) -> None:
    if item.status not in statuses:
        raise InputError(
            f"The memory {_named(item)} is {item.status}, so it cannot be {verb}. "
            f"`perdure memory why {item.id}` shows its history."
        )


def _require_unique(index: MemoryIndex, text: str, *own: MemoryRecord) -> None:
    if (duplicate := index.by_duplicate_key.get(duplicate_key(text))) and duplicate not in own:
        raise InputError(
            f"The memory {_named(duplicate)} says the same. Delete or edit that one first."
        )


def _named(item: MemoryRecord) -> str:
    """Return the start of a memory's text in quotes, which is how a message names it."""
    return f'"{one_line(item.wording.text, 60)}"'

"""The methods of an open store that read and change a user's memories."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo

from perdure.client.scope import UserScope
from perdure.client.search import check_search
from perdure.components.memory import upkeep
from perdure.components.memory.admission import MAX_METADATA_CHARS
from perdure.components.memory.delivery import block_for
from perdure.components.memory.events import Action, MemoryKind
from perdure.components.memory.memory_index import (
    UNDECIDED,
    AppliedChange,
    MemoryIndex,
    MemoryRecord,
    Status,
    read_memories,
)
from perdure.components.memory.search import has_metadata, require_no_operator, search_memories
from perdure.core.event import has_content
from perdure.core.log import THREAD
from perdure.errors import InputError
from perdure.store.contract import Place
from perdure.system import dates
from perdure.system.clock import as_datetime, as_ms, now_ms
from perdure.system.timezones import local_day, span_ms
from perdure.threads.inputs import checked_json, checked_timezone

_WHICH = ("active", "pending", "all")

When = datetime | date | str


@dataclass(frozen=True, slots=True)
class Remembered:
    """A memory: a rule for how to behave, or a fact about the user.

    `quote`, `thread` and `message_id` say where it was learned, and are None for a memory that was
    added by hand. A "pending" memory waits for review, and so does the withdrawal of a "questioned"
    one. `at` is when it was said. From `until` on it is "ended", and no longer delivered. `topics`
    are further words by which it is found, and `metadata` is the program's own.
    """

    id: str
    kind: MemoryKind
    text: str
    status: Status | Literal["ended"]
    at: datetime
    quote: str | None
    reason: str | None
    thread: str | None
    message_id: str | None
    supersedes: str | None
    superseded_by: str | None
    until: datetime | None = None
    topics: str = ""
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Changed:
    """A step in a memory's history, with its text after that step."""

    id: str
    at: datetime
    action: Action
    text: str
    quote: str | None
    reason: str | None
    thread: str | None
    message_id: str | None


@dataclass(frozen=True, slots=True)
class Use:
    """The event that showed a memory to the model, by its thread and position."""

    thread: str
    seq: int
    at: datetime


@dataclass(frozen=True, slots=True)
class Why:
    """A memory, its changes, and the threads that used it.

    `history` is oldest first, and includes the memories that this one replaced.
    """

    memory: Remembered
    history: tuple[Changed, ...]
    used: tuple[Use, ...]


class UserMemories(UserScope):
    """The methods of an open store that deal with memories. Another user's id is not found."""

    async def memories(
        self,
        *,
        user: str | None = None,
        which: str = "active",
        metadata: Mapping[str, Any] | None = None,
        as_of: When | None = None,
    ) -> list[Remembered]:
        """Return a user's memories, oldest first.

        Args:
            user: The user whose data this is. The default is the local user.
            which: "active" for those in force, "pending" for those that wait for review, or "all"
                to include past ones.
            metadata: Only those with each of these values. A list allows any of its items.
            as_of: Those that were true then, in place of the "active" ones. It is a time, a day, or
                words such as "last March".
        """
        if which not in _WHICH:
            raise InputError(f"which is {which!r}. Choose one of {', '.join(_WHICH)}.")
        index, now = await read_memories(self._store, self._owner(user)), now_ms()
        times, filters = _times(as_of, "", "as_of"), _checked_filter(metadata)

        def wanted(item: MemoryRecord) -> bool:
            if which != "active":
                return which == "all" or item.status in UNDECIDED
            return item.held_during(times) if times else item.holds(now)

        found = (item for item in index.items.values() if wanted(item))
        return [as_remembered(index, item) for item in found if has_metadata(item, filters)]

    async def search_memories(
        self,
        query: str,
        *,
        user: str | None = None,
        limit: int = 10,
        kind: MemoryKind | None = None,
        metadata: Mapping[str, Any] | None = None,
        as_of: When | None = None,
        timezone: str | None = None,
    ) -> list[Remembered]:
        """Return the memories that best match a text, the best first.

        Args:
            query: The text to look for. If it names a time, such as "yesterday", what was said or
                true then comes first.
            user: The user whose data this is. The default is the local user.
            limit: The most memories to return.
            kind: Only "fact" or only "rule".
            metadata: Only those with each of these values. A list allows any of its items.
            as_of: Only those that were true then, and not those that are now. It is a time, a day,
                or words such as "last March".
            timezone: The zone in which a day is meant. The default is the machine's.
        """
        check_search(query, limit)
        if kind not in (None, *get_args(MemoryKind)):
            raise InputError(f"A memory's kind is 'rule' or 'fact', not {kind!r}.")
        zone, index = (
            checked_timezone(timezone),
            await read_memories(self._store, self._owner(user)),
        )
        found = await search_memories(
            self._store,
            index,
            query,
            limit,
            meaning=self._meaning,
            zone=zone,
            as_of=_times(as_of, zone, "as_of"),
            kind=kind,
            metadata=_checked_filter(metadata),
        )
        return [as_remembered(index, item) for item in found]

    async def memory_prompt(
        self,
        query: str = "",
        *,
        user: str | None = None,
        budget_tokens: int = 1000,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Return a user's memories as a block for your own system prompt, or "" if there are none.

        Args:
            query: The user's message. If not all memories fit, those that match it go first.
            user: The user whose data this is. The default is the local user.
            budget_tokens: The most tokens that the memories may take.
            metadata: Only those with each of these values. A list allows any of its items.
        """
        check_search(query, 1)
        if type(budget_tokens) is not int or budget_tokens < 1:
            raise InputError(f"budget_tokens is {budget_tokens!r}. Give a whole number from 1 up.")
        index = await read_memories(self._store, self._owner(user))
        filters = _checked_filter(metadata)
        return await block_for(self._store, index, query, budget_tokens, self._meaning, filters)

    async def add_memory(
        self,
        text: str,
        *,
        kind: MemoryKind = "fact",
        user: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        at: When | None = None,
        until: When | None = None,
    ) -> Remembered:
        """Add a memory. If the same text exists, return that memory.

        Args:
            text: What to remember.
            kind: "fact" or "rule".
            user: The user whose data this is. The default is the local user.
            metadata: A JSON object of your own, by which a search can filter.
            at: When it was said. The default is now.
            until: The last time or day at which it holds.
        """
        said, ends = _times(at, "", "at"), _times(until, "", "until")
        memory = await upkeep.add(
            self._store,
            self._owner(user),
            text,
            kind,
            said_ms=said.start if said else 0,
            ends_ms=ends.stop if ends else 0,
            metadata=checked_metadata(metadata),
        )
        return await self._as_current(memory, user)

    async def edit_memory(
        self,
        id: str,
        text: str | None = None,
        *,
        kind: MemoryKind | None = None,
        user: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Remembered:
        """Change a memory's text, kind or metadata, and return the memory.

        Args:
            id: The memory's id.
            text: The new text, or None to keep it.
            kind: The new kind, or None to keep it.
            user: The user whose data this is. The default is the local user.
            metadata: A JSON object that replaces all of its metadata, or None to keep that.
        """
        labels = None if metadata is None else checked_metadata(metadata)
        memory = await upkeep.edit(self._store, self._owner(user), id, text, kind, labels)
        return await self._as_current(memory, user)

    async def delete_memory(self, id: str, *, user: str | None = None) -> Remembered:
        """Stop using a memory. It stays in the history, and `undo_memory` brings it back.

        To erase it for good, use `forget`.

        Args:
            id: The memory's id.
            user: The user whose data this is. The default is the local user.
        """
        return await self._as_current(await upkeep.delete(self._store, self._owner(user), id), user)

    async def undo_memory(
        self, id: str | None = None, *, changes: int | None = None, user: str | None = None
    ) -> Remembered:
        """Undo the latest change to a memory, and return that memory.

        Args:
            id: The memory's id. The default is the memory that changed last.
            changes: How many steps with this id the caller saw in its `Why.history`. If it has
                had more since, Conflict is raised.
            user: The user whose data this is. The default is the local user.
        """
        memory = await upkeep.undo(self._store, self._owner(user), id, changes)
        return await self._as_current(memory, user)

    async def restore_memory(self, id: str, *, user: str | None = None) -> Remembered:
        """Bring back a memory that was deleted, withdrawn, replaced, rejected or undone.

        Args:
            id: The memory's id. One that is in force stays as it is.
            user: The user whose data this is. The default is the local user.
        """
        memory = await upkeep.restore(self._store, self._owner(user), id)
        return await self._as_current(memory, user)

    async def review_memory(self, id: str, *, accept: bool, user: str | None = None) -> Remembered:
        """Accept or reject a change that `Memory(review=True)` is holding.

        Args:
            id: The memory's id.
            accept: Whether to apply the change.
            user: The user whose data this is. The default is the local user.
        """
        memory = await upkeep.review(self._store, self._owner(user), id, accept=accept)
        return await self._as_current(memory, user)

    async def switch_memory(self, on: bool, *, user: str | None = None) -> None:
        """Turn memory on or off for a user.

        Args:
            on: False keeps the memories, but none is shown to the model and none is extracted.
            user: The user whose data this is. The default is the local user.
        """
        if not isinstance(on, bool):
            raise InputError(f"switch_memory takes True or False, not {on!r}.")
        await upkeep.switch(self._store, self._owner(user), on)

    async def memory_is_on(self, *, user: str | None = None) -> bool:
        """Return whether memory is on for a user.

        Args:
            user: The user whose data this is. The default is the local user.
        """
        return (await read_memories(self._store, self._owner(user))).on

    async def why(self, id: str, *, user: str | None = None) -> Why:
        """Return where a memory came from, how it has changed, and which threads were given it.

        Args:
            id: The memory's id.
            user: The user whose data this is. The default is the local user.
        """
        store, index = self._store, await read_memories(self._store, self._owner(user))
        memory = upkeep.find(index, id)
        changes = sorted(change for each in lineage(index, memory) for change in each.changes)
        names = {log.id: log.name for log in await store.list_logs(kind=THREAD, owner=index.owner)}
        used = []
        wordings = {Place(index.log, change.wording.seq) for change in memory.changes}
        given = {
            one.place for one in await store.derivations((), wordings) if one.place.log in names
        }
        for place, record in sorted((await store.records_at(given)).items()):
            if record.event.shown() and has_content(record.event):
                used.append(Use(names[place.log], place.seq, as_datetime(record.at_ms)))
        used.sort(key=lambda use: use.at)
        return Why(as_remembered(index, memory), tuple(map(as_changed, changes)), tuple(used))

    async def _as_current(self, memory: MemoryRecord, user: str | None) -> Remembered:
        return as_remembered(await read_memories(self._store, self._owner(user)), memory)


def checked_metadata(given: object) -> str:
    """Return metadata as JSON, or "" if there is none."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"metadata must be a JSON object, not {type(given).__name__}.")
    text = checked_json({**given}, "metadata") if given else ""
    if len(text) > MAX_METADATA_CHARS:
        raise InputError(
            f"metadata may have {MAX_METADATA_CHARS:,} characters of JSON. Shorten it."
        )
    return text


def _checked_filter(given: object) -> dict[str, Any]:
    filters: dict[str, Any] = json.loads(checked_metadata(given) or "{}")
    require_no_operator(filters)
    return filters


def _times(when: object, zone: str, what: str) -> range | None:
    """Return the times that `when` names: one instant, or whole days in `zone`."""
    if when is None:
        return None
    if isinstance(when, str):
        with contextlib.suppress(ValueError):
            when = (date if len(when) <= 10 else datetime).fromisoformat(when)
    if isinstance(when, datetime):
        aware = when.replace(tzinfo=ZoneInfo(zone)) if zone and not when.tzinfo else when
        with contextlib.suppress(ValueError, OverflowError):
            if (at_ms := as_ms(aware)) > 0:
                return range(at_ms, at_ms + 1)
    elif isinstance(when, date):
        return span_ms(when, when, zone)
    elif isinstance(when, str):
        lead, today = "until" if what == "until" else "in", local_day(now_ms(), zone)
        for found in dates.expressions(f"{lead} {when[:100]}", today, looking_back=True):
            return span_ms(found.period.first, found.period.last, zone)
    raise InputError(
        f'{what} is {str(when)[:100]!r}. Give a time or a day after 1970, such as "2026-03-01", or '
        'words such as "last March".'
    )


def lineage(index: MemoryIndex, memory: MemoryRecord) -> list[MemoryRecord]:
    """Return a memory, followed by those that it replaced, directly or not."""
    return [memory, *index.predecessors(memory)]


def as_remembered(index: MemoryIndex, memory: MemoryRecord) -> Remembered:
    first, old = memory.changes[0], index.items.get(memory.supersedes)
    return Remembered(
        memory.id,
        memory.wording.kind,
        memory.wording.text,
        "ended" if memory.status == "active" and memory.has_ended(now_ms()) else memory.status,
        as_datetime(memory.since_ms),
        first.event.quote or None,
        first.event.reason or memory.reason or None,
        first.event.thread or None,
        first.event.message_id or None,
        old.id if old else None,
        memory.superseded_by if memory.superseded_by in index.items else None,
        as_datetime(memory.wording.ends_ms) if memory.wording.ends_ms else None,
        memory.wording.topics,
        json.loads(memory.wording.metadata or "{}"),
    )


def as_changed(change: AppliedChange) -> Changed:
    event = change.event
    evidence = (
        text or None for text in (event.quote, event.reason, event.thread, event.message_id)
    )
    return Changed(
        event.id, as_datetime(change.at_ms), event.action, change.wording.text, *evidence
    )

"""The index of a user's memories, folded from their memory log.

    proposed --> pending --accepted--> active --superseded, deleted or withdrawn--> (history)
                    '--rejected-->     ^  |  '--questioned--> still in force, until that is decided
    added -----------------------------'  '--edited--> the same, with a new wording

Every change pushes the memory's previous state, and `undone` pops it.
"""

import bisect
import contextlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeVar, cast

from perdure.components.contract import (
    THREAD,
    Aggregate,
    Event,
    LogName,
    Logs,
    LogState,
    Record,
    Source,
)
from perdure.components.contract.toolkit import (
    STORE_MEANING,
    Meaning,
    clean,
    estimate_tokens,
    significant_terms,
)
from perdure.components.memory.events import (
    MEMORY,
    Action,
    EditApplied,
    MemoriesOutdated,
    MemoryChanged,
    MemoryKind,
    MemorySwitched,
    MemoryWritten,
    ProposalsJudged,
    ReplacementExplained,
)
from perdure.errors import NotFound

T = TypeVar("T")

LINE_TOKENS = 3  # what a line of the block adds to a memory's text

Status = Literal[
    "active", "pending", "questioned", "superseded", "deleted", "withdrawn", "rejected", "undone"
]
IN_FORCE = ("active", "questioned")
UNDECIDED = ("pending", "questioned")
_OUTDATING_ACTIONS = ("edited", "deleted", "withdrawn", "undone", "accepted")


class Wording(NamedTuple):
    """One version of a memory's text, and the position at which it was written."""

    seq: int
    kind: MemoryKind
    text: str
    topics: str = ""
    ends_ms: int = 0
    metadata: str = ""

    def written(self, id: str) -> MemoryWritten:
        """Return the event that gives the memory `id` this wording."""
        return MemoryWritten(id, self.kind, self.text, self.topics, self.ends_ms, self.metadata)


class AppliedChange(NamedTuple):
    """A change to a memory, and the wording that the memory had afterwards."""

    seq: int
    at_ms: int
    event: MemoryChanged
    wording: Wording


class MemoryState(NamedTuple):
    """A memory's status and wording, and the change that led to them."""

    status: Status
    wording: Wording
    by: AppliedChange | None  # None before the first change


class MemoryRecord:
    """One memory. `origin` is the message that it was drawn from, if any."""

    __slots__ = (
        "_terms",
        "changes",
        "id",
        "origin",
        "proposing_replies",
        "reason",
        "stack",
        "tokens",
    )

    def __init__(self, id: str, wording: Wording, origin: Source | None) -> None:
        self.id = id
        self.origin = origin
        self.stack = [MemoryState("undone", wording, None)]
        self.changes: list[AppliedChange] = []
        self.proposing_replies: list[Source] = []  # those that proposed it, or a change to it
        self.reason = ""  # why it replaced another memory
        self.tokens = 0
        self._terms: tuple[str, set[str]] = ("", set())  # with the text that they are of

    @property
    def terms(self) -> set[str]:
        """The significant terms of its text."""
        if self._terms[0] != (text := self.wording.text):
            self._terms = (text, significant_terms(text))
        return self._terms[1]

    @property
    def status(self) -> Status:
        return self.stack[-1].status

    @property
    def wording(self) -> Wording:
        return self.stack[-1].wording

    @property
    def latest(self) -> AppliedChange | None:
        """The newest change that has not been undone."""
        return self.stack[-1].by

    @property
    def supersedes(self) -> str:
        events = (s.by.event for s in reversed(self.stack) if s.by)
        return next((e.other for e in events if e.action in ("added", "proposed", "accepted")), "")

    @property
    def superseded_by(self) -> str:
        return self.latest.event.other if self.latest and self.status == "superseded" else ""

    @property
    def said_ms(self) -> int:
        """When the user last changed this memory, by a message or by hand."""
        return self.latest.event.said_ms or self.latest.at_ms if self.latest else 0

    @property
    def since_ms(self) -> int:
        """When the user first said it, or added it."""
        return self.changes[0].event.said_ms or self.changes[0].at_ms

    def has_ended(self, at_ms: int) -> bool:
        """Return whether its own end, as in "until Friday", has come by `at_ms`."""
        return 0 < self.wording.ends_ms <= at_ms

    def holds(self, at_ms: int) -> bool:
        """Return whether it is in force, and has not ended by `at_ms`."""
        return self.status in IN_FORCE and not self.has_ended(at_ms)

    def held_during(self, times: range) -> bool:
        """Return whether it was true at any of these `times`. A removed memory never was."""
        if self.status == "superseded":
            is_current = self.said_ms > times.start
        else:
            is_current = self.status in IN_FORCE
        return is_current and self.since_ms < times.stop and not self.has_ended(times.start)


def normalise(text: str) -> str:
    return " ".join(clean(text).split())


def duplicate_key(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, spacing or final stop."""
    return normalise(text).casefold().rstrip(".!\u3002")


class MemoryIndex(LogState):
    """One user's memories. It advances in place as the log grows."""

    def __init__(self, log: str = "", owner: str = "") -> None:
        super().__init__(log, owner)
        self.items: dict[str, MemoryRecord] = {}  # oldest first, and none that is erased
        self._in_force: dict[MemoryKind, dict[int, dict[str, MemoryRecord]]] = {
            "rule": {},
            "fact": {},
        }
        self.by_duplicate_key: dict[str, MemoryRecord] = {}  # in force or pending
        self.tokens = 0  # the total of the memories in force
        self.retired_ms: dict[str, int] = {}  # when each duplicate key last went out of force
        self.erased_origins: set[Source] = set()
        self.edits: dict[str, dict[int, EditApplied]] = {}  # by thread, and by position in it
        self._written: dict[str, Wording] = {}
        self._changed: list[tuple[int, str]] = []
        self._switches: list[int] = []  # the times at which it went off, on, off...
        self._shared: dict[Callable[[], Any], Any] = {}

    @property
    def size(self) -> int:
        return len(self.items)

    @property
    def on(self) -> bool:
        return len(self._switches) % 2 == 0

    def shared(self, make: Callable[[], T]) -> T:
        """Return this index's one result of `make`, such as a cache. An erasure drops both."""
        if make not in self._shared:
            self._shared[make] = make()
        return cast(T, self._shared[make])

    def was_on(self, at_ms: int) -> bool:
        """Return whether the user had memory switched on at `at_ms`."""
        return bisect.bisect_right(self._switches, at_ms) % 2 == 0

    def is_superseded(self, thread: str, seq: int) -> bool:
        """Return whether an applied edit has replaced the message at `seq` of the log `thread`."""
        return any(edit.supersedes(seq) for edit in self.edits.get(thread, {}).values())

    def source(self, item: MemoryRecord) -> Source:
        return Source(item.wording.seq, item.wording.seq, self.log)

    def newest(
        self, budget_tokens: int, wanted: Callable[[MemoryRecord], bool] = bool
    ) -> list[MemoryRecord]:
        """Return the memories in force that fit in the budget: rules first, then newest first.

        One that does not fit is skipped. They are grouped by size, so that filling the last gap
        does not take a walk through them all.
        """
        chosen, left = [], budget_tokens

        def fits(item: MemoryRecord) -> bool:
            return item.tokens <= left

        for by_size in self._in_force.values():
            runs = [takewhile(fits, reversed(items.values())) for items in by_size.values()]
            for item in heapq.merge(*runs, key=lambda item: item.changes[-1].seq, reverse=True):
                if fits(item) and wanted(item):
                    chosen.append(item)
                    left -= item.tokens
        return chosen

    def changed_since(self, seq: int) -> list[MemoryRecord]:
        """Return the memories in force that changed after `seq`, in the order of `newest`."""
        changed = self._changed[bisect.bisect_left(self._changed, (seq + 1, "")) :]
        items = (self.items[id] for id in dict.fromkeys(id for _, id in reversed(changed)))
        current = (item for item in items if item.status in IN_FORCE)
        return sorted(current, key=lambda item: item.wording.kind != "rule")

    def changes_after(self, seq: int, limit: int) -> list[tuple[int, MemoryRecord]]:
        """Return the position and the memory of each of the first `limit` changes after `seq`."""
        start = bisect.bisect_left(self._changed, (seq + 1, ""))
        return [(at, self.items[id]) for at, id in self._changed[start : start + limit]]

    def predecessors(self, item: MemoryRecord) -> Iterator[MemoryRecord]:
        """Yield the memory that `item` replaced, then the one which that replaced, and so on."""
        for old in self.chain(item, lambda each: each.supersedes):
            if old.superseded_by != item.id:
                return
            yield old
            item = old

    def chain(
        self, item: MemoryRecord, link: Callable[[MemoryRecord], str]
    ) -> Iterator[MemoryRecord]:
        """Yield the memories that `link` leads to from `item`, each at most once."""
        seen = {item.id}
        while (id := link(item)) in self.items and id not in seen:
            seen.add(id)
            item = self.items[id]
            yield item

    def successor(self, item: MemoryRecord) -> MemoryRecord | None:
        """Return `item` or its latest replacement, whichever is in force, or else None."""
        *_, last = item, *self.chain(item, lambda each: each.superseded_by)
        return last if last.status in IN_FORCE else None

    async def matching(
        self,
        logs: Logs,
        query: str,
        limit: int,
        wanted: Callable[[MemoryRecord], bool],
        meaning: Meaning = STORE_MEANING,
    ) -> list[MemoryRecord]:
        """Return the `wanted` memories that best match `query`."""
        found: list[MemoryRecord] = []
        count = 2 * limit
        while self.log:
            matches = await logs.search(MEMORY, self.owner, query, limit=count, meaning=meaning)
            records = [match.record for match in matches]
            items = ((r.seq, self.items.get(getattr(r.event, "id", ""))) for r in records)
            found = [
                item for seq, item in items if item and item.wording.seq == seq and wanted(item)
            ]
            if len(found) >= limit or len(records) < count:
                break
            count *= 8
        return found[:limit]

    async def change(
        self, logs: Logs, decide: Callable[["MemoryIndex"], Sequence[Event]], key: str | None = None
    ) -> "MemoryIndex":
        """Append what `decide` returns for the current index, and return the index afterwards.

        Nothing is written if the log already has an event with `key`.
        """
        result = await Aggregate(logs, MemoryIndex, self.log).update(decide, key)
        if any(
            type(event) is MemorySwitched or getattr(event, "action", "") in _OUTDATING_ACTIONS
            for event in result.events
        ):
            # An idle thread looks at the memories when its next turn starts.
            for thread in await logs.busy_logs(THREAD, self.owner):
                with contextlib.suppress(NotFound):
                    await logs.append(thread.id, [MemoriesOutdated()])
        return result.state

    def apply(self, record: Record) -> None:
        event = record.event
        if type(event) is MemoryWritten and event.text:
            self._written[event.id] = wording = Wording(
                record.seq, event.kind, event.text, event.topics, event.ends_ms, event.metadata
            )
            if event.id not in self.items:
                self.items[event.id] = MemoryRecord(
                    event.id, wording, next(iter(event.sources), None)
                )
        elif type(event) is MemoryWritten:
            self.erased_origins.update(event.sources)
        elif type(event) is ReplacementExplained and event.id in self.items:
            self.items[event.id].reason = event.reason
        elif type(event) is MemoryChanged and (item := self.items.get(event.id)):
            self._apply_change(item, record, event)
        elif type(event) is ProposalsJudged:
            for id in {*event.repeats, *(id for id, _ in event.verdicts)}:
                if id in self.items:
                    self.items[id].proposing_replies.append(event.echo)
        elif type(event) is EditApplied:
            self.edits.setdefault(event.thread, {})[event.at] = event
        elif type(event) is MemorySwitched and event.on != self.on:
            self._switches.append(max([record.at_ms, *self._switches[-1:]]))

    def _apply_change(self, item: MemoryRecord, record: Record, event: MemoryChanged) -> None:
        before = item.stack[-1]
        if event.action == "undone":
            item.stack.pop()
        wording = self._written.pop(item.id, item.wording)
        if (replaced := self.items.get(event.other)) and not (item.changes or wording.metadata):
            # Inherited metadata is not stored again, so it is erased with the memory that gave it.
            wording = wording._replace(metadata=replaced.wording.metadata)
            item.stack[0] = before = before._replace(wording=wording)
        change = AppliedChange(record.seq, record.at_ms, event, wording)
        item.changes.append(change)
        if event.action != "undone":
            item.stack.append(
                MemoryState(_status_after(event.action, before.status), wording, change)
            )
        if self._in_force[before.wording.kind].get(item.tokens, {}).pop(item.id, None):
            self.tokens -= item.tokens
        item.tokens = estimate_tokens(wording.text) + LINE_TOKENS
        old = duplicate_key(before.wording.text)
        if self.by_duplicate_key.get(old) is item:
            del self.by_duplicate_key[old]
            if not event.by_edit:  # the new message, which is older, may say the same
                self.retired_ms[old] = event.said_ms or record.at_ms
        if item.status in IN_FORCE:
            self._in_force[wording.kind].setdefault(item.tokens, {})[item.id] = item
            self.tokens += item.tokens
        if item.status in (*IN_FORCE, "pending"):
            new = old if wording is before.wording else duplicate_key(wording.text)
            self.by_duplicate_key.setdefault(new, item)
        self._changed.append((record.seq, item.id))


def within_budget(items: Iterable[MemoryRecord], budget_tokens: int) -> list[MemoryRecord]:
    """Return `items` in their order, skipping each that no longer fits in the budget."""
    chosen = []
    for item in items:
        if item.tokens <= budget_tokens:
            chosen.append(item)
            budget_tokens -= item.tokens
    return chosen


def _status_after(action: Action, before: Status) -> Status:
    match action:
        case "added":
            return "active"
        case "proposed":
            return "pending"
        case "edited":
            return before
        case "accepted":
            return "withdrawn" if before == "questioned" else "active"
        case "rejected":
            return "active" if before == "questioned" else "rejected"
    return action


async def read_memories(logs: Logs, owner: str) -> MemoryIndex:
    """Return the current index of `owner`'s memories."""
    return await Aggregate(logs, MemoryIndex, LogName(MEMORY, owner)).load()


async def open_memories(logs: Logs, owner: str, beside: str = "") -> MemoryIndex:
    """Return an index that can be changed, creating `owner`'s memory log if there is none.

    Work for a thread gives that thread's log as `beside`, so that none is created after an erasure.
    """
    log = await logs.open_log(MEMORY, owner, "", beside=beside)
    return await Aggregate(logs, MemoryIndex, log.id).load(log)

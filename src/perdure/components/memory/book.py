"""A user's memories: a log of their own, its fold, and the rules for adding to it."""

import secrets
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Literal, get_args

from msgspec import Struct

from perdure.core.event import ERASED, Content, Event, Source, stored
from perdure.core.log import HeadMoved, Logs
from perdure.core.text import clean
from perdure.errors import InputError

MEMORY = "memory"  # the kind of log
MAX_MEMORY_CHARS = 1000

MemoryKind = Literal["rule", "fact"]


@stored("MemoryAdded")
class MemoryAdded(Event, frozen=True):
    """Its source is the message that `quote` is from. One added by hand has neither."""

    id: str
    kind: MemoryKind
    text: Content[str] = ERASED
    quote: Content[str] = ""
    thread: Content[str] = ""
    message_id: Content[str] = ""


class Remembered(Struct, frozen=True):
    """A memory: a rule for how to behave, or a fact about the user."""

    id: str
    kind: MemoryKind
    text: str
    at: datetime
    quote: str | None
    thread: str | None
    message_id: str | None


class Item(Struct, frozen=True):
    """A memory with its place in the user's log, and the log of the thread it was learned in."""

    memory: Remembered
    source: Source
    learned_in: str


def normalise(text: str) -> str:
    return " ".join(clean(text).split())


def gist(text: str) -> str:
    """What two spellings of one memory have in common."""
    return normalise(text).casefold().rstrip(".!")


def new_id() -> str:
    return f"m{secrets.token_hex(4)}"


class Book:
    """The fold of one user's memory log, read on from where it stopped."""

    def __init__(self, log: str) -> None:
        self.log = log
        self.head = 0
        self.items: list[Item] = []  # oldest first
        self.by_gist: dict[str, Item] = {}

    async def catch_up(self, logs: Logs) -> "Book":
        for record in await logs.read(self.log, self.head):
            if record.seq <= self.head:  # another reader got here first
                continue
            self.head = record.seq
            if isinstance(event := record.event, MemoryAdded):
                at = datetime.fromtimestamp(record.at_ms / 1000, UTC)
                receipt = (event.quote or None, event.thread or None, event.message_id or None)
                item = Item(
                    Remembered(event.id, event.kind, event.text, at, *receipt),
                    Source(record.seq, record.seq, self.log),
                    event.sources[0].log if event.sources else "",
                )
                self.items.append(item)
                self.by_gist[gist(event.text)] = item
        return self

    async def change(self, logs: Logs, decide: Callable[[], Sequence[Event]]) -> None:
        """Append what `decide` makes of the book as it stands at the moment of the append."""
        while True:
            await self.catch_up(logs)
            try:
                if events := decide():
                    await logs.append(self.log, events, expected_head=self.head)
            except HeadMoved:
                continue
            await self.catch_up(logs)
            return


async def list_memories(logs: Logs, user: str) -> list[Remembered]:
    log = await logs.find_log(MEMORY, user, "")
    return [item.memory for item in (await Book(log.id).catch_up(logs)).items] if log else []


async def add_memory(logs: Logs, user: str, text: str, kind: MemoryKind) -> Remembered:
    """Add a memory by hand. If the user already has it, that one is returned."""
    if kind not in get_args(MemoryKind):
        raise InputError(f"A memory's kind is 'rule' or 'fact', not {kind!r}.")
    text = normalise(text) if isinstance(text, str) else ""
    if not 0 < len(text) <= MAX_MEMORY_CHARS:
        raise InputError(
            f"A memory is text of 1 to {MAX_MEMORY_CHARS:,} characters; this has {len(text):,}."
        )
    book = Book((await logs.open_log(MEMORY, user, "")).id)
    await book.change(
        logs, lambda: [] if gist(text) in book.by_gist else [MemoryAdded(new_id(), kind, text)]
    )
    return book.by_gist[gist(text)].memory

"""Memory in a thread: delivery before each turn, and extraction after it.

Extraction is follow-up work behind a cursor, so no message is missed and no reply waits for it.
What it admits goes to the user's log in one keyed append, which a crash cannot make happen twice.
"""

import contextlib
import threading
from collections.abc import Sequence
from functools import partial

from msgspec import Struct, field

from perdure.components.memory import delivery
from perdure.components.memory.book import MEMORY, Book
from perdure.components.memory.extraction import (
    EXTRACTION_PROMPT,
    MIN_MESSAGE_CHARS,
    Proposal,
    Said,
    admit,
    build_prompt,
    read_proposals,
)
from perdure.core import events as ev
from perdure.core.component import Component, Effect, Moment, Runtime, Work
from perdure.core.event import Content, Event, Record, Source, stored
from perdure.core.log import KeyTaken
from perdure.core.text import clip, estimate_tokens
from perdure.core.thread import Thread
from perdure.errors import ConfigError
from perdure.models.model import Models, as_models

CACHED_USERS = 256
MESSAGES_PER_PASS = 17
PART_TOKENS = 2000  # of messages in one request
MAX_READ_CHARS = 100_000  # of one message; a longer one is a pasted document
MAX_TRIES = 3  # at the same messages, before they are passed over


@stored("MemoriesDelivered", ignorable=True)
class MemoriesDelivered(Event, frozen=True):
    turn: int
    through: int  # the position in the user's memory log
    ids: tuple[str, ...] = ()


@stored("ExtractionStarted", ignorable=True)
class ExtractionStarted(Event, frozen=True):
    """Fixes which messages a pass reads, so that a rerun finds its recorded answers."""

    through: int


@stored("ExtractionFinished", ignorable=True)
class ExtractionFinished(Event, frozen=True):
    """With a `cause` it failed, and is tried again after the next turn."""

    through: int
    cause: str = ""
    added: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()
    texts: Content[tuple[str, ...]] = ()


@stored("ExtractionApplied")
class ExtractionApplied(Event, frozen=True):
    """In the user's log, with the memories that it admitted."""

    extraction: str
    added: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()

    def key(self) -> str:
        return self.extraction


class _State(Struct):
    delivered_for: int = 0  # a turn
    delivered_through: int = 0
    notes: dict[int, int] = field(
        default_factory=dict
    )  # in view, each with the position it followed
    unread: list[int] = field(default_factory=list)  # messages whose turns have stopped
    noted: int = 0  # the newest message that has been among them
    reading: int = 0  # `through` of the pass under way
    passes: int = 0
    failures: int = 0  # in a row
    resting: bool = False


class Memory(Component[_State]):
    """Remembers lasting facts and rules about each user, and brings them to their other threads.

    `model` extracts them, by default the agent's. `budget_tokens` bounds what a thread is told. A
    turn waits up to `catch_up_s` for extraction that is still owed in the user's threads.
    """

    name = "memory"
    State = _State

    def __init__(
        self,
        *,
        model: Models | None = None,
        budget_tokens: int = 1000,
        catch_up_s: float = 10.0,
        prompt: str = EXTRACTION_PROMPT,
    ) -> None:
        if budget_tokens < 1 or catch_up_s < 0:
            raise ConfigError("Memory needs budget_tokens >= 1 and catch_up_s >= 0.")
        self.models = as_models(model) if model else ()
        self._budget_tokens = budget_tokens
        self._catch_up_s = catch_up_s
        self._prompt = prompt
        self._local = threading.local()  # a book is folded by one event loop

    def fold(self, state: _State, record: Record, thread: Thread) -> None:
        event = record.event
        if isinstance(event, ev.TurnEnded | ev.TurnFailed):
            if event.turn > state.noted:
                state.unread.append(event.turn)
                state.noted = event.turn
            state.resting = False
        elif type(event) is ev.NoteAdded and event.reason == self.name:
            state.notes[record.seq] = state.delivered_through
        elif type(event) is ev.PrefixCut:
            lost = [after for note, after in state.notes.items() if thread.view.index(note) is None]
            if lost:  # a summary may leave them out, so they are told again
                state.delivered_for, state.delivered_through, state.notes = 0, min(lost), {}
        elif type(event) is MemoriesDelivered:
            state.delivered_for, state.delivered_through = event.turn, event.through
        elif type(event) is ExtractionStarted:
            state.reading = event.through
        elif type(event) is ExtractionFinished:
            state.reading, state.passes = 0, state.passes + 1
            state.failures = state.failures + 1 if event.cause else 0
            state.resting = bool(event.cause)
            if not 0 < state.failures < MAX_TRIES:
                state.unread = [seq for seq in state.unread if seq > event.through]
                state.failures = 0

    def prepare(self, state: _State, moment: Moment) -> Work:
        turn, view = moment.turn.id, moment.thread.view
        if state.delivered_for == turn:
            return ()
        window = moment.usable_models()[0].window
        budget = min(self._budget_tokens, window // 8) if window else self._budget_tokens
        # The block is set while nothing is cached yet; after that, news comes as a note.
        as_block = not view.accepted and not view.sections.get(self.name)
        run = partial(self._deliver, turn, state.delivered_through, as_block, budget)
        return [Effect("memory:deliver", run)]

    def follow_up(self, state: _State, moment: Moment) -> Sequence[Effect]:
        if not state.unread or state.resting:
            return ()
        through = state.reading or state.unread[:MESSAGES_PER_PASS][-1]
        messages = [seq for seq in state.unread[:MESSAGES_PER_PASS] if seq <= through]
        marks = () if state.reading else (ExtractionStarted(through),)
        return [Effect("memory:extract", partial(self._extract, messages, state.passes), marks)]

    async def _book(self, runtime: Runtime) -> Book:
        log = await runtime.logs.open_log(MEMORY, runtime.log.owner, "")
        books: dict[str, Book] = vars(self._local).setdefault("books", {})
        book = books.pop(log.id, None)
        books[log.id] = book = book if book and book.head <= log.head else Book(log.id)
        if len(books) > CACHED_USERS:
            del books[next(iter(books))]
        return await book.catch_up(runtime.logs) if book.head < log.head else book

    async def _deliver(
        self, turn: int, after: int, as_block: bool, budget: int, runtime: Runtime
    ) -> Sequence[Event]:
        await runtime.finish_follow_ups(self._catch_up_s)
        book = await self._book(runtime)
        news = [i for i in book.items if i.source.first > after and i.learned_in != runtime.log.id]
        chosen = delivery.choose(news, budget)
        done = MemoriesDelivered(turn, book.head, tuple(item.memory.id for item in chosen))
        sources = tuple(item.source for item in chosen)
        if not chosen:
            return [done]
        if as_block:
            text = delivery.render(delivery.BLOCK, chosen)
            return [ev.InstructionsSet(self.name, text, sources=sources), done]
        text = delivery.render(delivery.NOTE, chosen)
        return [ev.NoteAdded("memory", turn, text, sources=sources), done]

    async def _extract(self, messages: list[int], number: int, runtime: Runtime) -> Sequence[Event]:
        through, log = messages[-1], runtime.log
        said = [message for seq in messages if (message := await _said(runtime, seq))]
        book, models = await self._book(runtime), runtime.models(self.name)
        max_output = models[0].reserve
        # Half of the room, since a provider may count well above our estimate.
        room = ((models[0].window or 10 * PART_TOKENS) - max_output) // 2
        known = delivery.choose(book.items, min(self._budget_tokens, room // 4))
        texts = [item.memory.text for item in known]
        room -= build_prompt(self._prompt, [], [], max_output).tokens() + room // 4
        proposals: list[Proposal | None] = []
        for index, part in enumerate(_parts(said, max(100, min(room, PART_TOKENS)))):
            opened = ev.SideCallOpened(
                f"extraction:{number}:{index}",
                "extraction",
                follow_up=True,
                prompt=build_prompt(self._prompt, texts, part, max_output),
                sources=(*(Source(m.seq, m.seq) for m in part), *(item.source for item in known)),
            )
            reply = await runtime.call_model(opened, models)
            if isinstance(reply, ev.SideCallAbandoned):
                return [ExtractionFinished(through, reply.cause)]
            proposals += read_proposals(reply.text)
        if not proposals:
            return [ExtractionFinished(through)]
        key = f"extraction:{log.id}:{through}"

        def decide() -> list[Event]:
            added, refused = admit(proposals, said, book.by_gist, log=log.id, thread=log.name)
            return [*added, ExtractionApplied(key, tuple(m.id for m in added), tuple(refused))]

        with contextlib.suppress(KeyTaken):  # applied before a crash
            await book.change(runtime.logs, decide)
        return [await _finished(runtime, book, key, through)]


async def _said(runtime: Runtime, seq: int) -> Said | None:
    (record,) = await runtime.logs.read(runtime.log.id, seq - 1, limit=1)
    event = record.event
    if isinstance(event, ev.MessageReceived) and len(event.text.strip()) >= MIN_MESSAGE_CHARS:
        return Said(seq, event.id, record.at_ms, clip(event.text, MAX_READ_CHARS))
    return None


def _parts(said: Sequence[Said], tokens: int) -> list[list[Said]]:
    """Messages in groups that each fit one request. A long message is split."""
    parts: list[list[Said]] = []
    free = 0
    for message in said:
        step = max(1, len(message.text) * tokens // max(tokens, estimate_tokens(message.text)))
        for start in range(0, len(message.text), step):
            text = message.text[start : start + step]
            if (size := estimate_tokens(text)) > free:
                parts.append([])
                free = tokens
            parts[-1].append(Said(message.seq, message.message_id, message.at_ms, text))
            free -= size
    return parts


async def _finished(runtime: Runtime, book: Book, key: str, through: int) -> ExtractionFinished:
    record = await runtime.logs.find(book.log, key)
    applied = record.event if record else None
    if not isinstance(applied, ExtractionApplied):
        raise RuntimeError(f"{key} is missing from the memory log")
    items = [item for item in book.items if item.memory.id in applied.added]
    return ExtractionFinished(
        through,
        added=applied.added,
        refused=applied.refused,
        texts=tuple(item.memory.text for item in items),
        sources=tuple(item.source for item in items),
    )

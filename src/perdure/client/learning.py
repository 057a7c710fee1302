"""Has a model read imported messages for memories, with no agent. It goes on where it stopped."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple, cast

from perdure.client.history import REMEMBER_AGENT
from perdure.components.memory.component import MAX_TRIES
from perdure.components.memory.extraction import imported_text
from perdure.components.memory.history import HistoryOffered, HistoryRead, HistoryReader
from perdure.components.memory.memory_index import read_memories
from perdure.components.memory.settings import MemorySettings
from perdure.components.output.component import Output
from perdure.core import events as ev
from perdure.core.attempts import BLAMELESS
from perdure.core.limits import Limits
from perdure.core.log import THREAD, LogInfo
from perdure.core.mount import Mount
from perdure.core.spending import SPENDING_LIMIT, PeriodLimit
from perdure.errors import InputError, PerdureError
from perdure.models.policy import Policy
from perdure.runtime.engine import Engine, Engines
from perdure.runtime.folds import read_thread
from perdure.runtime.owner_protocols import ChildHost
from perdure.runtime.spec import AgentSpec
from perdure.runtime.turn_scope import Dependencies
from perdure.store.contract import Store
from perdure.threads.submit import post

LOOK_BACK = 200  # events, among which the last batch nearly always ended

Progress = Callable[[int, int], object]  # gets the messages that were read, and how many there are

logger = logging.getLogger("perdure")


def rows_for(messages: object, thread: str | None) -> list[dict[str, Any]]:
    """Return `messages` as rows to import, each with a thread and an id.

    An id that is made up depends on all the messages so far. So a conversation that is given again,
    or has grown, adds only what is new.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    elif isinstance(messages, Mapping):
        messages = [messages]
    if not isinstance(messages, Iterable):
        raise InputError(f"Give a list of messages, not {type(messages).__name__}.")
    rows, so_far = [], hashlib.sha256()
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping):
            raise InputError(f'Message {number} must be a dict with a "role" and a "content".')
        row = {**message}
        if isinstance(at := row.get("at"), date):
            row["at"] = at.isoformat()
        so_far.update(ascii([row.get(name) for name in ("role", "content", "at", "id")]).encode())
        digest = so_far.hexdigest()[:16]
        thread = thread or f"remembered-{digest[:12]}"
        rows.append(
            {"thread": thread, "id": digest} | {k: v for k, v in row.items() if v is not None}
        )
    return rows


class _Unread(NamedTuple):
    """The user's messages in a thread that have not been read. `work` is the reader's log."""

    first_ms: int
    work: LogInfo
    messages: list[int]


@dataclass(frozen=True)
class Learner:
    """Reads one user's imported messages. `metadata` is JSON for each new memory."""

    store: Store
    user: str
    policy: Policy
    settings: MemorySettings
    timezone: str = ""
    metadata: str = ""
    limits: Sequence[PeriodLimit] = ()

    async def require_memory_on(self) -> None:
        """Raise InputError if the user or the settings have memory switched off."""
        if not ((await read_memories(self.store, self.user)).on and self.settings.enabled):
            raise InputError(f"Memory is off for user {self.user!r}. Switch it on, and try again.")

    async def learn(self, threads: Sequence[LogInfo], progress: Progress | None) -> list[str]:
        """Read what is new in `threads`, the oldest first. Return the ids of changed memories."""
        await self.require_memory_on()
        found = [await self._unread(thread) for thread in threads]
        unread = sorted(filter(None, found), key=lambda one: one.first_ms)
        changed: list[str] = []
        done, total = 0, sum(len(one.messages) for one in unread)
        mount = Mount([HistoryReader(self.settings), Output()], REMEMBER_AGENT)
        spec = AgentSpec(
            REMEMBER_AGENT, self.policy, mount, Limits(), self.store, Dependencies(None)
        )
        spec.inherited_limits = self.limits
        async with Engines(spec, lambda _: cast(ChildHost, None)).open() as engine:  # no children
            for _, work, left in unread:
                failures = 0
                while left:
                    # After a failure, messages are read singly, so that a bad one takes no other.
                    batch = left[: 1 if failures else self.settings.max_messages]
                    read = await self._read(engine, work, tuple(batch))
                    changed += read.changed
                    failures = failures + 1 if read.cause else 0
                    if read.cause in BLAMELESS:
                        raise await self._failure(work, read)
                    if failures >= MAX_TRIES:
                        logger.warning("A message was not read for memories (%s).", read.cause)
                    elif failures:
                        continue
                    failures, before = 0, len(left)
                    left = [seq for seq in left if seq not in read.messages]
                    done += before - len(left)
                    if progress:
                        progress(done, total)
        return [*dict.fromkeys(changed)]

    async def _unread(self, thread: LogInfo) -> _Unread | None:
        store, name = self.store, f"{thread.id}-remember"
        work = await store.find_log(THREAD, self.user, name)
        reads = await store.find_all(work.id, [HistoryRead.type]) if work else []
        events = [cast(HistoryRead, record.event) for record in reads]
        seen = {seq for event in events if not event.cause for seq in event.messages}
        state = await read_thread(store, thread.id)
        messages = [
            message
            for record in await store.find_all(thread.id, [ev.MessageImported.type])
            if record.seq not in seen and not state.is_superseded(record.seq)
            if (message := imported_text(record, "")) and message.role == "user"
        ]
        if not messages:
            return None
        work = await store.open_log(THREAD, self.user, name, agent=REMEMBER_AGENT, parent=thread.id)
        return _Unread(messages[0].at_ms, work, [message.seq for message in messages])

    async def _read(self, engine: Engine, work: LogInfo, messages: tuple[int, ...]) -> HistoryRead:
        """Read a batch. If a crash or another caller has left one open, that is read instead."""
        await engine.resolve_models()
        head = await self.store.head(work.id)
        last = await self.store.find_all(work.id, [HistoryRead.type], max(0, head - LOOK_BACK))
        last = last or await self.store.find_all(work.id, [HistoryRead.type])
        number = cast(HistoryRead, last[-1].event).number + 1 if last else 1
        offered = HistoryOffered(number, messages, self.timezone, self.metadata)
        with engine.session(work) as session:
            await post(self.store, work.id, offered)
            record = await session.wait_for_event(HistoryRead(number).key())
        return cast(HistoryRead, record and record.event)

    async def _failure(self, work: LogInfo, read: HistoryRead) -> PerdureError:
        abandoned = await self.store.find_all(work.id, [ev.SideCallAbandoned.type])
        detail = cast(ev.SideCallAbandoned, abandoned[-1].event).detail if abandoned else read.cause
        kind = InputError if read.cause == SPENDING_LIMIT else PerdureError  # users may read it
        return kind(
            f"The messages are stored, but the model could not read them all: {detail} "
            "Run this again to go on."
        )

"""`perdure.open`, which opens a store with no agent, for reading and upkeep."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from perdure.audit.explain import Explanation, explain, explanation_for_end_user
from perdure.audit.verify import Report, verify
from perdure.client.decisions import decisions_around
from perdure.client.erasure.methods import UserErasure
from perdure.client.files import UserFiles
from perdure.client.history import REMEMBER_AGENT, Message, find_thread, read_history
from perdure.client.memories import UserMemories
from perdure.client.pending import Pending, pending_items
from perdure.client.remembering import UserRemembering
from perdure.client.results import UserResults
from perdure.client.runs import UserRuns
from perdure.client.search import Hit, search_threads
from perdure.client.stories import UserStories
from perdure.client.thread import StoredThread
from perdure.core.log import THREAD, WORKFLOW
from perdure.core.meaning import Embeds
from perdure.errors import NotFound
from perdure.runtime import blocking
from perdure.store.contract import Store
from perdure.store.location import Location, locate, open_store
from perdure.system.clock import as_datetime
from perdure.system.concurrency import in_thread
from perdure.threads import answers
from perdure.threads.inputs import checked_id, checked_timezone

if TYPE_CHECKING:
    from perdure.client.transfer.importer import Imported
    from perdure.client.transfer.sources import Rows
    from perdure.models.embedder import Embedder


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread in a listing.

    `status` is "running" while work is owed, and otherwise "waiting", "idle" or "failed".
    """

    id: str
    user: str
    agent: str
    status: str
    created: datetime
    updated: datetime
    parent: str | None  # the thread whose child this is


class AsyncStore(
    UserMemories, UserRemembering, UserFiles, UserResults, UserStories, UserErasure, UserRuns
):
    """An open store, from `async with perdure.open(...)`. An agent accepts it as its `store`."""

    async def threads(
        self, *, user: str | None = None, limit: int | None = None
    ) -> list[ThreadInfo]:
        """Return a user's threads, the most recently active first.

        Args:
            user: The user whose data this is. The default is the local user.
            limit: The most threads to return. The default is all.
        """
        logs = await self._store.list_logs(kind=THREAD, owner=self._owner(user))
        names = {log.id: log.name for log in logs}
        return [
            ThreadInfo(
                t.name,
                t.owner,
                t.agent,
                t.status,
                as_datetime(t.created_ms),
                as_datetime(t.updated_ms),
                names.get(t.parent),
            )
            for t in logs
            if t.head and t.agent != REMEMBER_AGENT
        ][:limit]

    def thread(self, id: str, user: str | None = None) -> StoredThread:
        """Return a handle with which to read a thread, or approve, deny, answer or cancel in it.

        Args:
            id: The thread's id.
            user: The user whose data this is. The default is the local user.
        """
        return StoredThread(lambda: contextlib.nullcontext(self._store), id, self._owner(user))

    async def history(
        self,
        thread: str,
        *,
        user: str | None = None,
        superseded: bool = False,
        rejected: bool = False,
    ) -> list[Message]:
        """Return every message, reply and tool result of a thread, in full.

        Args:
            thread: The thread's id.
            user: The user whose data this is. The default is the local user.
            superseded: Include the messages that edits replaced.
            rejected: Include the answers that have not passed their checks.
        """
        log = await find_thread(self._store, self._owner(user), checked_id(thread, "thread"))
        return await read_history(
            self._store, log, superseded=superseded, rejected=rejected, end_user=self._end_user
        )

    async def pending(self, *, user: str | None = None, everyone: bool = False) -> list[Pending]:
        """Return the approvals and questions that wait for a person, oldest first.

        Args:
            user: The user whose data this is. The default is the local user.
            everyone: Look in the threads of all users.
        """
        owner = self._only if everyone else self._owner(user)
        logs = [
            log for kind in (THREAD, WORKFLOW) for log in await self._store.busy_logs(kind, owner)
        ]
        found: list[Pending] = []
        for log in sorted(logs, key=lambda log: log.updated_ms):
            with contextlib.suppress(NotFound):  # it was erased meanwhile
                if not log.parent:  # a child's requests are listed on its parent
                    asks = await answers.pending(self._store, log)
                    found += pending_items(
                        [a for a in asks if a.needs_person and not a.awaits], log
                    )
        return found

    async def search(
        self,
        query: str,
        *,
        user: str | None = None,
        limit: int = 10,
        thread: str | None = None,
        rerank: bool = False,
        timezone: str | None = None,
    ) -> list[Hit]:
        """Return the messages that best match a text. All that was committed before is searched.

        Args:
            query: The text to look for.
            user: The user whose data this is. The default is the local user.
            limit: The most hits to return.
            thread: Search only this thread. The default is all of the user's threads.
            rerank: Have a small local model reorder the best hits. This needs the `embeddings`
                extra.
            timezone: The zone in which "yesterday" or the like is meant, if the query says so.
        """
        return await search_threads(
            self._store,
            self._owner(user),
            query,
            limit,
            thread,
            rerank,
            end_user=self._end_user,
            zone=checked_timezone(timezone),
            meaning=self._meaning,
        )

    async def import_messages(
        self, source: "Rows", *, user: str | None = None, agent: str | None = None
    ) -> "Imported":
        """Add history to a user's threads, or restore a full export. Nothing is added twice.

        Args:
            source: The path of a JSON Lines file, or its lines or rows. Each row is a Chat
                Completions message with a `thread`, or another row of `export`, from which
                memories, files, results and stories come back. It may also be an export of
                ChatGPT's or Claude's, as JSON or ZIP, or Mem0's memories.
            user: The user whose data this is. The default is the local user.
            agent: The name of the agent that the threads belong to.
        """
        from perdure.client.transfer.importer import import_input
        from perdure.client.transfer.reader import Input

        owner = self._owner(user)
        with Input() as given:
            await in_thread(lambda: given.read(source, agent))
            return await import_input(self._store, owner, given)

    def export_messages(
        self, thread: str | None = None, *, user: str | None = None
    ) -> AsyncGenerator[dict[str, Any]]:
        """Yield a user's messages, as the rows that `import_messages` reads.

        Args:
            thread: Export only this thread. The default is all of the user's threads.
            user: The user whose data this is. The default is the local user.
        """
        from perdure.client.transfer.exporter import export_rows

        return export_rows(self._store, self._owner(user), thread, end_user=self._end_user)

    async def export(self, *, user: str | None = None) -> AsyncGenerator[dict[str, Any]]:
        """Yield all of a user's data that `forget` would erase.

        The rows of `export_messages` come first. Memories, derivations, events and objects follow,
        each with a `type`. `import_messages` restores them in another store.

        Args:
            user: The user whose data this is. The default is the local user.
        """
        from perdure.client.transfer.records import export_records

        rest = export_records(self._store, self._owner(user), end_user=self._end_user)
        for rows in (self.export_messages(user=user), rest):
            async with contextlib.aclosing(rows):
                async for row in rows:
                    yield row

    async def explain(
        self, thread: str, *, call: int | None = None, user: str | None = None
    ) -> Explanation:
        """Return what went into one of a thread's requests, and what was left out.

        Args:
            thread: The thread's id.
            call: The request's number, from 1. The default is the conversation's last request.
            user: The user whose data this is. The default is the local user.
        """
        log = await find_thread(self._store, self._owner(user), checked_id(thread, "thread"))
        found = await explain(self._store, log, call)
        if self._end_user:
            return await explanation_for_end_user(self._store, log, found)
        decisions = await decisions_around(self._store, log.id, found.seq)
        return dataclasses.replace(found, decisions=decisions)

    async def verify(self) -> Report:
        """Check the whole store. It is sound if the report has no `faults`."""
        return await verify(self._store)

    async def vacuum(self) -> None:
        """Give back the disk space that removed data took up. On SQLite, writers wait meanwhile."""
        await self._store.vacuum()


class BlockingStore:
    """An open store, from `with perdure.open(...)`.

    It has the methods of `AsyncStore`, without `await`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        opened = AsyncStore(store)
        self.threads = blocking.wrap(opened.threads)
        self.thread = opened.thread
        self.pending = blocking.wrap(opened.pending)
        self.runs = blocking.wrap(opened.runs)
        self.signal = blocking.wrap(opened.signal)
        self.history = blocking.wrap(opened.history)
        self.search = blocking.wrap(opened.search)
        self.import_messages = blocking.wrap(opened.import_messages)
        self.memories = blocking.wrap(opened.memories)
        self.search_memories = blocking.wrap(opened.search_memories)
        self.memory_prompt = blocking.wrap(opened.memory_prompt)
        self.refused_memories = blocking.wrap(opened.refused_memories)
        self.remember = blocking.wrap(opened.remember)
        self.remember_imported = blocking.wrap(opened.remember_imported)
        self.add_memory = blocking.wrap(opened.add_memory)
        self.edit_memory = blocking.wrap(opened.edit_memory)
        self.delete_memory = blocking.wrap(opened.delete_memory)
        self.undo_memory = blocking.wrap(opened.undo_memory)
        self.restore_memory = blocking.wrap(opened.restore_memory)
        self.review_memory = blocking.wrap(opened.review_memory)
        self.switch_memory = blocking.wrap(opened.switch_memory)
        self.memory_is_on = blocking.wrap(opened.memory_is_on)
        self.why = blocking.wrap(opened.why)
        self.forget = blocking.wrap(opened.forget)
        self.delete_thread = blocking.wrap(opened.delete_thread)
        self.delete_file = blocking.wrap(opened.delete_file)
        self.erasure_is_unfinished = blocking.wrap(opened.erasure_is_unfinished)
        self.vacuum = blocking.wrap(opened.vacuum)
        self.files = blocking.wrap(opened.files)
        self.file_versions = blocking.wrap(opened.file_versions)
        self.read_bytes = blocking.wrap(opened.read_bytes)
        self.read_file = blocking.wrap(opened.read_file)
        self.upload = blocking.wrap(opened.upload)
        self.write_file = blocking.wrap(opened.write_file)
        self.result = blocking.wrap(opened.result)
        self.explain = blocking.wrap(opened.explain)
        self.stories = blocking.wrap(opened.stories)
        self.story = blocking.wrap(opened.story)
        self.story_versions = blocking.wrap(opened.story_versions)
        self.write_story = blocking.wrap(opened.write_story)
        self.restore_story = blocking.wrap(opened.restore_story)
        self.refresh_story = blocking.wrap(opened.refresh_story)
        self.publish_story = blocking.wrap(opened.publish_story)
        self.share_story = blocking.wrap(opened.share_story)
        self.set_story_view = blocking.wrap(opened.set_story_view)
        self.diff_story = blocking.wrap(opened.diff_story)
        self.story_html = blocking.wrap(opened.story_html)
        self.thread_from_story = blocking.wrap(opened.thread_from_story)
        self.verify = blocking.wrap(opened.verify)

    def export_messages(
        self, thread: str | None = None, *, user: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """The blocking version of `AsyncStore.export_messages`, with the same arguments."""
        return blocking.iterate(AsyncStore(self._store).export_messages(thread, user=user))

    def export(self, *, user: str | None = None) -> Iterator[dict[str, Any]]:
        """The blocking version of `AsyncStore.export`, with the same arguments."""
        return blocking.iterate(AsyncStore(self._store).export(user=user))


class _Opening:
    """What `open` returns: a context manager for either `with` or `async with`."""

    def __init__(self, location: Location, embedder: Embeds | None) -> None:
        self._embedder = embedder
        self._path = locate(location)

    async def __aenter__(self) -> AsyncStore:
        self._store = await open_store(self._path)
        self._store.embedder = self._embedder
        return AsyncStore(self._store)

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()

    def __enter__(self) -> BlockingStore:
        blocking.wait(self.__aenter__())
        return BlockingStore(self._store)

    def __exit__(self, *_: object) -> None:
        blocking.wait(self.__aexit__())


def open(store: Location = None, *, embedder: "Embedder | str | None" = None) -> _Opening:
    """Open a store, with `with` or `async with`.

    Args:
        store: The path of an SQLite file, or a postgresql:// URL. The default is that of `Agent`.
        embedder: A model with which memories and messages are also found by meaning.
    """
    if embedder is None:
        return _Opening(store, None)
    from perdure.models.embedder import as_embedder

    return _Opening(store, as_embedder(embedder))

"""The methods of an open store that extract memories from conversations held elsewhere."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from perdure.client.history import REMEMBER_AGENT, find_thread
from perdure.client.memories import Remembered, as_remembered, checked_metadata
from perdure.client.scope import UserScope
from perdure.components.memory.events import ProposalsJudged
from perdure.components.memory.memory_index import read_memories
from perdure.components.memory.settings import MemorySettings
from perdure.core.log import THREAD
from perdure.errors import InputError
from perdure.system.clock import as_datetime
from perdure.system.concurrency import in_thread
from perdure.threads.inputs import checked_id, checked_timezone

if TYPE_CHECKING:
    from perdure.client.learning import Learner
    from perdure.components.memory.component import Memory
    from perdure.models.model import Models
    from perdure.models.policy import Policy


@dataclass(frozen=True, slots=True)
class Refusal:
    """A change to the memories that a model proposed, and that was refused for `cause`.

    `thread` has the messages that were read. It is None if it has been deleted since.
    """

    at: datetime
    cause: str
    thread: str | None


class UserRemembering(UserScope):
    """The methods of an open store that have a model read messages for memories."""

    async def remember(
        self,
        messages: Iterable[Mapping[str, Any]] | str,
        *,
        user: str | None = None,
        model: "Models | Policy",
        thread: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timezone: str | None = None,
        memory: "Memory | None" = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> list[Remembered]:
        """Store a conversation, extract memories from it, and return those that changed.

        A call that is repeated, or whose conversation has grown, reads only what is unread. A
        memory that was withdrawn comes back with that status, and one that was replaced is named
        by its successor's `supersedes`. `refused_memories` says why a proposal was not kept.

        Args:
            messages: Chat Completions messages, each with an optional `at` and `id`, or the text of
                one message of the user's.
            user: The user whose data this is. The default is the local user.
            model: The model that extracts.
            thread: The thread that keeps the messages. The default is named after the first.
            metadata: A JSON object that each new memory gets. With none, a replacement keeps
                that of the memory which it replaces.
            timezone: The user's time zone, for words such as "tomorrow".
            memory: A `Memory(...)` whose settings to use, such as `language` or `review`.
            progress: Called after each batch, with the messages read so far and their total.
        """
        from perdure.client.learning import rows_for
        from perdure.client.transfer.importer import import_input
        from perdure.client.transfer.reader import Input

        learner = self._learner(user, model, memory, timezone, metadata)
        await learner.require_memory_on()
        with Input() as given:
            await in_thread(lambda: given.read(rows_for(messages, thread), None))
            await import_input(self._store, learner.user, given)
        logs = [await find_thread(self._store, learner.user, one.name) for one in given.threads]
        return await self._changed(learner.user, await learner.learn(logs, progress))

    async def remember_imported(
        self,
        *,
        user: str | None = None,
        model: "Models | Policy",
        threads: Iterable[str] | None = None,
        timezone: str | None = None,
        memory: "Memory | None" = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> list[Remembered]:
        """Extract memories from imported history that is still unread, as `remember` does.

        Args:
            user: The user whose data this is. The default is the local user.
            model: The model that extracts.
            threads: The ids of the threads to read. The default is all of the user's.
            timezone: The user's time zone, for words such as "tomorrow".
            memory: A `Memory(...)` whose settings to use, such as `language` or `review`.
            progress: Called after each batch, with the messages read so far and their total.
        """
        learner, store = self._learner(user, model, memory, timezone, None), self._store
        if threads is None:
            logs = [
                g for g in await store.list_logs(kind=THREAD, owner=learner.user) if not g.parent
            ]
        else:
            names = [threads] if isinstance(threads, str) else threads
            logs = [await find_thread(store, learner.user, checked_id(n, "thread")) for n in names]
        return await self._changed(learner.user, await learner.learn(logs, progress))

    async def refused_memories(self, *, user: str | None = None) -> list[Refusal]:
        """Return the cause of each proposal that was refused, with an agent or not, oldest first.

        Args:
            user: The user whose data this is. The default is the local user.
        """
        store, index = self._store, await read_memories(self._store, self._owner(user))
        if not index.log:
            return []
        logs = await store.list_logs(kind=THREAD, owner=index.owner)
        names = {log.id: log.name for log in logs}
        read_for = {log.id: log.parent for log in logs if log.agent == REMEMBER_AGENT}
        refusals = []
        for record in await store.find_all(index.log, [ProposalsJudged.type]):
            judged, at = cast(ProposalsJudged, record.event), as_datetime(record.at_ms)
            thread = names.get(read_for.get(judged.echo.log, judged.echo.log))
            refusals += [Refusal(at, cause, thread) for _, cause in judged.verdicts if cause]
        return refusals

    def _learner(
        self,
        user: str | None,
        model: "Models | Policy",
        memory: "Memory | None",
        timezone: str | None,
        metadata: Mapping[str, Any] | None,
    ) -> "Learner":
        from perdure.client.learning import Learner
        from perdure.models.policy import effective_policy

        if not isinstance(memory, MemorySettings | None):
            raise InputError("memory must be a Memory, as in memory=Memory(language='French').")
        return Learner(
            self._store,
            self._owner(user),
            effective_policy(model),
            memory or MemorySettings(),
            checked_timezone(timezone),
            checked_metadata(metadata),
            self._limits,
        )

    async def _changed(self, user: str, ids: list[str]) -> list[Remembered]:
        index = await read_memories(self._store, user)
        return [as_remembered(index, index.items[id]) for id in ids if id in index.items]

"""A handle on one thread of an agent."""

from typing import Any

from perdure.agent import blocking
from perdure.agent.answers import respond
from perdure.agent.compacting import CompactionReport, compact, unpin
from perdure.agent.history import Message, find_thread, read_history
from perdure.agent.reply import Pending, as_pending
from perdure.core import events as ev
from perdure.core.log import LogInfo
from perdure.errors import ConfigError
from perdure.runtime import answers, turns
from perdure.runtime.engine import Blueprint


def require_agent(log: LogInfo, name: str) -> LogInfo:
    if log.agent not in (name, ""):  # an imported thread has none until one runs it
        raise ConfigError(
            f"Thread {log.name!r} belongs to the agent {log.agent!r}, and this one is {name!r}. "
            "Run it with its own agent, or start another thread."
        )
    return log


class Thread:
    """From `agent.thread(id)`. It works from any process that shares the store."""

    def __init__(self, blueprint: Blueprint, thread: str, user: str) -> None:
        self.id = thread
        self.user = user
        self._blueprint = blueprint

    def __repr__(self) -> str:
        return f"Thread({self.id!r}, user={self.user!r})"

    async def history(self) -> list[Message]:
        """Every message, reply and tool result, whole, including what compaction put aside."""
        async with self._blueprint.engine() as engine:
            log = await find_thread(engine.store, self.user, self.id)
            return await read_history(engine.store, log)

    def history_sync(self) -> list[Message]:
        return blocking.wait(self.history())

    async def pending(self) -> tuple[Pending, ...]:
        """What the thread's turn is waiting for."""
        async with self._blueprint.engine() as engine:
            log = await find_thread(engine.store, self.user, self.id)
            return as_pending(await answers.pending(engine.store, log))

    def pending_sync(self) -> tuple[Pending, ...]:
        return blocking.wait(self.pending())

    async def answer(self, id: str | None, text: str, *, decision: Any = None) -> None:
        """Respond to what is pending under `id`, which may be None if there is just one.

        It only records: `resume`, or `async with agent` in any process, goes on with the turn.
        `decision` is JSON for your own records, and the model never sees it.
        """
        async with self._blueprint.engine() as engine:
            await respond(engine.store, self.user, self.id, id, "answer", text, decision)

    def answer_sync(self, id: str | None, text: str, *, decision: Any = None) -> None:
        blocking.wait(self.answer(id, text, decision=decision))

    async def deny(self, id: str | None = None, reason: str = "", *, decision: Any = None) -> None:
        """Refuse what is pending. Like `answer`, it only records."""
        async with self._blueprint.engine() as engine:
            await respond(engine.store, self.user, self.id, id, "deny", reason, decision)

    def deny_sync(self, id: str | None = None, reason: str = "", *, decision: Any = None) -> None:
        blocking.wait(self.deny(id, reason, decision=decision))

    async def compact(self, guidance: str = "") -> CompactionReport:
        """Summarise the older part of the history now. `guidance` goes to the summariser.

        If a turn is running, that happens before its next request.
        """
        async with self._blueprint.engine() as engine:
            log = await find_thread(engine.store, self.user, self.id)
            return await compact(engine, require_agent(log, self._blueprint.name), guidance)

    def compact_sync(self, guidance: str = "") -> CompactionReport:
        async def compact() -> CompactionReport:
            async with self._blueprint.settling(self.user):
                return await self.compact(guidance)

        return blocking.wait(compact())

    async def unpin(self, message_id: str) -> None:
        """Let a message that was sent with `pin=True` be compacted like any other."""
        async with self._blueprint.engine() as engine:
            await unpin(
                engine.store, await find_thread(engine.store, self.user, self.id), message_id
            )

    def unpin_sync(self, message_id: str) -> None:
        blocking.wait(self.unpin(message_id))

    async def cancel(self, message_id: str | None = None) -> bool:
        """Stop that message's turn, or the oldest unfinished one, wherever it runs.

        Returns False if there is none, or if it ended first.
        """
        async with self._blueprint.engine() as engine:
            log = await find_thread(engine.store, self.user, self.id)
            require_agent(log, self._blueprint.name)
            unfinished = (await turns.peek(engine, log)).unfinished()
            named = [turn for turn, sent in unfinished.items() if message_id in (None, sent.id)]
            if not named:
                return False
            if named[0] != min(unfinished):  # it ends as soon as its turn comes
                await turns.post(engine.store, log.id, ev.CancelRequested(named[0]))
                return True
            with engine.seat(log) as seat:
                return await turns.cancel(engine, seat, named[0])

    def cancel_sync(self, message_id: str | None = None) -> bool:
        async def cancel() -> bool:
            async with self._blueprint.settling(self.user):
                return await self.cancel(message_id)

        return blocking.wait(cancel())

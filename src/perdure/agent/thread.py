"""A handle on one thread of an agent."""

from perdure.agent import blocking
from perdure.agent.history import Message, find_thread, read_history
from perdure.core import events as ev
from perdure.core.log import LogInfo
from perdure.errors import ConfigError
from perdure.runtime import turns
from perdure.runtime.engine import Blueprint


def require_agent(log: LogInfo, name: str) -> LogInfo:
    if log.agent != name:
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

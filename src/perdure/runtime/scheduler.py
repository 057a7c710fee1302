"""Decides which event logs to run in the background, and when.

To run a log, such as a thread's, is to do its pending work. The scheduler polls the store for an
agent's logs whose work is due, and passes each to the handler for its kind. It runs a bounded
number at once, and shares those slots among users, so that one user's backlog cannot keep another
waiting. Each user's first few logs also have slots in reserve, for when the shared ones are all
held by work that hangs. If a log's runner raises an exception, the log is paused for
FAULT_PAUSE_MS.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

from perdure.core.log import LogInfo
from perdure.errors import PerdureError
from perdure.store.contract import Store
from perdure.system.clock import now_ms
from perdure.system.safe_log_fields import facts

SCAN_INTERVAL_S = 0.25  # how often the store is polled for work that is due
FULL_SCAN_INTERVAL_S = 1.0  # the same while no shared slot is free
MAX_BACKGROUND_THREADS = 200  # the shared slots. The reserve has as many again
RESERVED_FOR_USER = 4
BACKLOG_WARNING_MS = 60_000  # the least time between two warnings of a backlog
FAULT_PAUSE_MS = 10_000  # the delay before work that raised an exception is retried

logger = logging.getLogger("perdure")


class LogHandler(Protocol):
    """Runs the logs of one kind."""

    async def start(self, log: LogInfo) -> None:
        """Begin to run a log in the background, unless it is running already."""

    async def join(self, log: LogInfo) -> None:
        """Wait until the log stops running locally. Cancelling the wait does not stop it."""

    def background_logs(self) -> list[LogInfo]:
        """Return the logs open in this process that no caller waits for. Each takes a slot."""


class Scheduler:
    """Schedules the logs that `store` lists under the name `agent`."""

    def __init__(self, store: Store, agent: str) -> None:
        self._store = store
        self._agent = agent
        self._handlers: dict[str, LogHandler] = {}  # by kind of log
        self._paused_until: dict[str, int] = {}  # by log id
        self._next_warning_ms = 0
        self._scan: asyncio.Task[None] | None = None

    def register(self, kind: str, handler: LogHandler) -> None:
        """Have `handler` run the logs of this kind. A kind with no handler is left alone."""
        self._handlers[kind] = handler

    def start_scanning(self) -> None:
        """Start polling for due work. Polls are skipped while worker processes run this agent."""
        self._scan = self._scan or asyncio.create_task(self._scan_forever())

    def stop_scanning(self) -> None:
        if self._scan:
            self._scan.cancel()
            self._scan = None

    async def dispatch(self, logs: Sequence[LogInfo], *, reserve: int | None = None) -> None:
        """Start as many of these logs as there are free slots. Skip leased and paused logs.

        A worker whose own slots are all held gives `reserve`, and then only that many are used.
        """
        ready = [
            log
            for log in logs
            if log.kind in self._handlers and not log.leased and not self._pause_end(log)
        ]
        if not ready:
            return
        running = self._background_logs()
        open_here = {log.id for log in running}
        shared = 0 if reserve else MAX_BACKGROUND_THREADS
        starting = with_slots(ready, running, shared, reserve or MAX_BACKGROUND_THREADS)
        for log in starting:
            await self._handlers[log.kind].start(log)
        if waiting := len({log.id for log in ready} - open_here - {log.id for log in starting}):
            self._warn_of_backlog(waiting, len(running) + len(starting))

    def _warn_of_backlog(self, waiting: int, running: int) -> None:
        if now_ms() >= self._next_warning_ms:
            self._next_warning_ms = now_ms() + BACKLOG_WARNING_MS
            logger.warning(
                "Work is waiting for room: %s threads are queued behind %s that are running. Look "
                "for tools that hang, or add workers.",
                waiting,
                running,
                extra=facts(agent=self._agent, queued=waiting, running=running),
            )

    async def run_job(self, log: LogInfo) -> int | None:
        """Run a log for a worker, until it has nothing more to do now.

        Returns the time at which to try again if the log is paused after an error. The log keeps
        running if this call is cancelled.
        """
        handler = self._handlers[log.kind]
        if not self._pause_end(log):
            await handler.start(log)
        await handler.join(log)
        return self._pause_end(log)

    def pause(self, log: LogInfo) -> None:
        """Do not schedule a log for FAULT_PAUSE_MS. A caller can still run it directly."""
        now = now_ms()
        self._paused_until = {id: end for id, end in self._paused_until.items() if end > now}
        self._paused_until[log.id] = now + FAULT_PAUSE_MS

    def _pause_end(self, log: LogInfo) -> int | None:
        end_ms = self._paused_until.get(log.id)
        return end_ms if end_ms and end_ms > now_ms() else None

    def _background_logs(self) -> list[LogInfo]:
        return [log for handler in self._handlers.values() for log in handler.background_logs()]

    async def _scan_forever(self) -> None:
        while True:
            try:
                if not self._store.has_workers(self._agent):
                    await self.dispatch(await self._store.owed(self._agent, now_ms()))
            except PerdureError as error:
                logger.error("Cannot check the store for pending work: %s", error)
                await asyncio.sleep(FAULT_PAUSE_MS / 1000)
            await asyncio.sleep(SCAN_INTERVAL_S)
            await self._wait_while_full()

    async def _wait_while_full(self) -> None:
        """Put off the next scan until a slot is free, since reading a long backlog costs CPU."""
        for _ in range(round(FULL_SCAN_INTERVAL_S / SCAN_INTERVAL_S) - 1):
            if len(self._background_logs()) < MAX_BACKGROUND_THREADS:
                return
            await asyncio.sleep(SCAN_INTERVAL_S)


def with_slots(
    ready: Sequence[LogInfo], running: Sequence[LogInfo], shared: int, reserve: int
) -> list[LogInfo]:
    """Return the `ready` logs that get a shared slot or a reserved one, in fair order."""
    per_owner = Counter(log.owner for log in running)
    reserved = sum(min(count, RESERVED_FOR_USER) for count in per_owner.values())
    starting: list[LogInfo] = []
    for log in in_fair_order(ready, running):
        is_reserved = per_owner[log.owner] < RESERVED_FOR_USER and reserved < reserve
        if is_reserved or len(running) + len(starting) < shared:
            starting.append(log)
            per_owner[log.owner] += 1
            reserved += is_reserved
    return starting


def in_fair_order(ready: Sequence[LogInfo], running: Iterable[LogInfo]) -> list[LogInfo]:
    """Order logs round-robin by owner, counting those that each owner has running already.

    Within a round, and for each owner, the given order is kept.
    """
    per_owner = Counter(log.owner for log in running)
    rounds: dict[str, int] = {}
    for log in ready:
        rounds[log.id] = per_owner[log.owner]
        per_owner[log.owner] += 1
    return sorted(ready, key=lambda log: rounds[log.id])

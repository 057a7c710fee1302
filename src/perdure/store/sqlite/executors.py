"""The two threads that own a store's connections, so that no event loop waits for a sync or a scan.

The writer commits whatever is queued in one transaction: concurrent threads share a sync, and a
lone commit waits for nothing. The reader serves queries, and looks out for other processes' writes.
"""

import asyncio
import contextlib
import math
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from perdure.errors import StoreClosed
from perdure.store.contract import UncancellableWrite
from perdure.store.sql.db import OperationResult, Unsynced, deliver
from perdure.store.sqlite.connection import SqliteConnection
from perdure.store.sqlite.faults import explain
from perdure.store.sqlite.schema import execute_when_free
from perdure.system.concurrency import resolve_future

POLL_S = 0.05
MAX_GROUP = 256

T = TypeVar("T")
Operation = Callable[[SqliteConnection], Any]
_Job = tuple[Operation, asyncio.Future[Any]]


class _ConnectionThread:
    """A thread that runs queued operations on one connection."""

    def __init__(self, db: SqliteConnection, path: Path) -> None:
        self._db = db
        self._path = path
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closing: tuple[Callable[[], None], asyncio.Future[None]] | None = None
        self._thread = threading.Thread(target=self._run, name="perdure-store", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def submit(
        self, operation: Callable[[SqliteConnection], T], uncancellable: bool = False
    ) -> asyncio.Future[T]:
        """Queue `operation`. It runs even if its future is cancelled.

        With `uncancellable`, a cancelled caller still waits to learn how it ended.
        """
        self._require_open()
        future: asyncio.Future[T] = UncancellableWrite() if uncancellable else asyncio.Future()
        self._jobs.put((operation, future))
        return future

    def close(self, first: Callable[[], None] = lambda: None) -> asyncio.Future[None]:
        """Finish what is queued, call `first`, and close the connection, all in the thread."""
        closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = (first, closed)
        self._jobs.put(None)
        return closed

    def join(self) -> None:
        self._thread.join()

    def _require_open(self) -> None:
        if self._closing:
            raise StoreClosed(f"The store {self._path} is closed. Open it again.")

    def _run(self) -> None:
        self._serve()
        if self._closing:
            first, closed = self._closing
            try:
                first()
            finally:
                self._db.close()
                deliver([(closed, None, None)])

    def _serve(self) -> None:
        raise NotImplementedError


class Writer(_ConnectionThread):
    """Commits queued operations in groups, and tells `on_commit` whether any was saved.

    It holds the lock `writing` during each transaction.
    """

    def __init__(
        self,
        db: SqliteConnection,
        path: Path,
        on_commit: Callable[[bool], None],
        writing: threading.Lock,
    ) -> None:
        self._writing = writing
        self.failed_at = -math.inf  # when a write last failed, by the monotonic clock
        self._on_commit = on_commit
        self._syncs = True  # the connection's present setting
        # SQLite's own waiting slows to one try in 100 ms, and so misses most of the pauses between
        # another process's transactions.
        db.execute("PRAGMA busy_timeout = 0")
        super().__init__(db, path)
        self.start()

    def _serve(self) -> None:
        while job := self._jobs.get():
            group = [job]
            while len(group) < MAX_GROUP and not self._jobs.empty():
                if (job := self._jobs.get()) is None:
                    self._jobs.put(None)
                    break
                group.append(job)
            with self._writing:
                outcomes = self._commit(group)
            self._on_commit(any(error is None for _, _, error in outcomes))
            deliver(outcomes)

    def _commit(self, group: list[_Job]) -> list[OperationResult]:
        db = self._db
        try:
            syncs = not all(isinstance(operation, Unsynced) for operation, _ in group)
            if syncs != self._syncs:
                db.execute(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
                self._syncs = syncs
            execute_when_free(db, "BEGIN IMMEDIATE")
            if len(group) == 1:
                outcomes: list[OperationResult] = [(group[0][1], group[0][0](db), None)]
            else:
                outcomes = [self._attempt(*job) for job in group]
            db.execute("COMMIT")
        except Exception as error:
            with contextlib.suppress(sqlite3.Error):
                db.rollback()
            if isinstance(error, sqlite3.OperationalError):
                self.failed_at = time.monotonic()
            return [(future, None, explain(error, self._path)) for _, future in group]
        return outcomes

    def _attempt(self, operation: Operation, future: asyncio.Future[Any]) -> OperationResult:
        """Run one operation of a group, so that its refusal does not undo the others."""
        self._db.execute("SAVEPOINT one")
        try:
            outcome: OperationResult = (future, operation(self._db), None)
        except sqlite3.OperationalError:
            raise  # the transaction itself may be gone
        except Exception as error:
            self._db.execute("ROLLBACK TO one")
            outcome = (future, None, explain(error, self._path))
        self._db.execute("RELEASE one")
        return outcome


class Reader(_ConnectionThread):
    """Runs queries, and calls `poll` every `POLL_S` to notice other processes' writes."""

    def __init__(self, db: SqliteConnection, path: Path, poll: Operation) -> None:
        self._poll = poll
        self._in_use = threading.Lock()  # held by whichever thread is using the connection
        super().__init__(db, path)

    def look_up(self, operation: Callable[[SqliteConnection], T]) -> asyncio.Future[T]:
        """Like `submit`, for a query that reads a few rows by an index.

        If the connection is free, the query runs at once in the caller's thread. That takes less
        time than waking another, and no writer can block it, since the store has a WAL.
        """
        if not self._in_use.acquire(blocking=False):
            return self.submit(operation)
        try:
            self._require_open()
            future: asyncio.Future[T] = asyncio.Future()
            outcome = self._answer(operation, future)
        finally:
            self._in_use.release()
        # The caller still yields to the event loop, so a run of look-ups cannot starve it.
        future.get_loop().call_soon(resolve_future, *outcome)
        return future

    def _answer(self, operation: Operation, future: asyncio.Future[Any]) -> OperationResult:
        try:
            return future, operation(self._db), None
        except Exception as error:
            return future, None, explain(error, self._path)

    def _serve(self) -> None:
        next_poll = 0.0
        while True:
            if time.monotonic() >= next_poll:
                # A fault that lasts is reported by the next query.
                with self._in_use, contextlib.suppress(sqlite3.Error):
                    self._poll(self._db)
                next_poll = time.monotonic() + POLL_S
            try:
                job = self._jobs.get(timeout=POLL_S)
            except queue.Empty:
                continue
            # Closing takes the lock too, since another event loop may be looking something up.
            with self._in_use:
                if job is None:
                    return
                outcome = self._answer(*job)
            deliver([outcome])

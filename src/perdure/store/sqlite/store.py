"""Implements the store contract on SQLite."""

import asyncio
import contextlib
import hashlib
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from perdure.core.event import Event
from perdure.core.log import HeadMoved
from perdure.errors import NotFound, StoreError
from perdure.store.contract import Lease, LeaseLost, LogStatus
from perdure.store.objects import ObjectFolder
from perdure.store.sql.db import IN_LIST, Db, ListParam, Unsynced
from perdure.store.sql.rows import as_rows, claim, holds, insert
from perdure.store.sql.store import SqlStore
from perdure.store.sqlite import schema, scrubber
from perdure.store.sqlite.executors import Reader, Writer
from perdure.store.sqlite.faults import explain
from perdure.store.sqlite.holders import HolderLocks
from perdure.system.clock import now_ms

DISOWN_RETRY_S = 1.0
MAX_CONTENDED = 10_000

T = TypeVar("T")


class SqliteStore(SqlStore):
    """The store in the file at `path`. Without `create`, a missing file raises NotFound."""

    _reader: Reader
    _writer: Writer
    _scrubber: scrubber.SqliteScrubber

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self._path = path = path.expanduser().resolve()  # lock files must not depend on an alias
        self.location = str(path)
        self._objects = ObjectFolder(path.with_name(f"{path.name}-objects"))
        write_lock = threading.Lock()
        self._scrubber = scrubber.SqliteScrubber(path, self._objects, write_lock)
        with contextlib.ExitStack() as undo:
            try:
                _require_file(path, create)
                writing = undo.enter_context(contextlib.closing(schema.connect(path)))
                schema.prepare(writing, path)
                owes_scrub = self._scrubber.is_owed(writing)
                reading = schema.connect(path)
            except (sqlite3.Error, OSError) as error:
                raise explain(error, path) from error
            undo.pop_all()
        if owes_scrub:
            self._scrubber.run(wait=False)
        self._holders = HolderLocks(path.with_name(f"{path.name}-locks"))
        self._held: dict[str, Lease] = {}
        self._contended: set[str] = set()  # logs whose lease was refused when last asked for
        self._grown: list[tuple[str, int]] = []  # new heads of the transaction under way
        writer = Writer(writing, path, self._committed, write_lock)
        super().__init__(Reader(reading, path, self._poll), writer)
        self._reader.start()

    def append(
        self,
        log: str,
        events: Sequence[Event],
        *,
        expected_head: int | None = None,
        lease: Lease | None = None,
        status: LogStatus | None = None,
        at_ms: int | None = None,
    ) -> Awaitable[int]:
        at = now_ms() if at_ms is None else at_ms
        rows = as_rows(events, at)

        def write(db: Db) -> int:
            number, head = self._guard(db, log, lease, expected_head, status)
            head = insert(db, log, number << 32 | head, events, rows)
            db.execute(
                "UPDATE logs SET head = ?, updated_ms = max(updated_ms, ?) WHERE number = ?",
                (head, at, number),
            )
            self._grown.append((log, head))
            return head

        return self._writer.submit(write, lease is not None)

    async def acquire(self, log: str) -> Lease | None:
        def take(db: Db) -> Lease | None:
            number, fence, holder, head = self._row(db, log, "number, fence, holder, head")
            if self._alive(log, holder):
                return None
            self._holders.announce()
            db.execute(
                "UPDATE logs SET fence = ?, holder = ? WHERE number = ?",
                (fence + 1, self._holders.own, number),
            )
            self._held[log] = lease = Lease(log, fence + 1, head)
            taken.append(lease)
            return lease

        def is_held(db: Db) -> bool:
            return self._alive(log, *self._row(db, log, "holder"))

        taken: list[Lease] = []
        # A waiter asks again and again, and should not take the write lock to hear "no".
        if log in self._contended or log in self._held:
            if await self._reader.submit(is_held):
                return None
            self._contended.discard(log)
        try:
            # A lease need not outlast a power cut, since its holder does not.
            lease = await self._writer.submit(Unsynced(take))
        except BaseException:  # failed or cancelled: nobody will release what `take` holds
            self._disown(log, taken)
            raise
        if lease is None:
            if len(self._contended) >= MAX_CONTENDED:
                self._contended.clear()
            self._contended.add(log)
        return lease

    async def release(
        self, lease: Lease, *, expected_head: int | None = None, status: LogStatus | None = None
    ) -> None:
        def give_up(db: Db) -> None:
            number, _ = self._guard(db, lease.log, lease, expected_head, status)
            db.execute("UPDATE logs SET holder = NULL WHERE number = ?", (number,))

        kept = False
        try:
            await self._writer.submit(Unsynced(give_up))  # undone, it is a crash just before
        except HeadMoved:
            kept = True
            raise
        except LeaseLost:
            pass
        except BaseException:
            self._disown(lease.log, [lease])
            raise
        finally:
            if not kept:  # also when the disk is full, so that this process can take it again
                self._forget(lease)

    async def vacuum(self) -> None:
        await asyncio.to_thread(self._scrubber.vacuum)

    async def put_object(self, data: bytes, log: str) -> str:
        def put() -> bool:
            """Return False if an erasure took the claim meanwhile, and perhaps the file too."""
            try:
                self._objects.put(digest, data)
            except FileNotFoundError:
                if wanted():
                    raise
                return False
            return wanted()

        def wanted() -> bool:
            # This runs in the worker thread, since dropping the log cancels the waiting task.
            with contextlib.closing(schema.connect(self._path)) as db:
                if holds(db, digest, number):
                    return True
                scrubber.owe_scrub(db, [digest])
            self._scrubber.run()
            return False

        digest = await asyncio.to_thread(lambda: hashlib.sha256(data).hexdigest())
        while True:  # a dropped log refuses the next claim
            number = await self._writer.submit(lambda db: claim(db, digest, self._number(db, log)))
            if await self._on_disk(put):
                return digest

    async def get_object(self, digest: str) -> bytes:
        return await self._on_disk(lambda: self._objects.get(digest))

    async def check_writable(self) -> None:
        def rewrite_header(db: Db) -> None:
            (version,) = db.execute("PRAGMA user_version").fetchall()[0]
            db.execute(f"PRAGMA user_version = {version}")

        self._require_no_recent_failure(self._writer.failed_at)
        await self._writer.submit(rewrite_header)

    async def close(self) -> None:
        def first() -> None:
            self._reader.join()  # so that the writer, closing last, folds the WAL into the file
            self._scrubber.close()
            self._holders.close()

        await self._index.close()
        if not self._writer.closed:
            self._reader.close()
            await self._writer.close(first)

    def _look_up(self, operation: Callable[[Db], T]) -> Awaitable[T]:
        return self._reader.look_up(operation)

    def _object(self, digest: str) -> bytes:
        return self._objects.get(digest)

    def _free(self, db: Db, digests: Collection[str], dropped: Collection[str]) -> None:
        scrubber.owe_scrub(db, digests)

    def _erasing(self, erase: Callable[[Db], tuple[T, list[tuple[str, int]]]]) -> Awaitable[T]:
        def run(db: Db) -> T:
            outcome, grown = erase(db)
            self._grown += grown
            return outcome

        return self._writer.submit(run)

    def _own_faults(self, db: Db) -> list[str]:
        return [row[0] for row in db.execute("PRAGMA integrity_check") if row[0] != "ok"]

    def _guard(
        self,
        db: Db,
        log: str,
        lease: Lease | None,
        expected: int | None,
        status: LogStatus | None,
    ) -> tuple[int, int]:
        """Check a write's conditions, set the status, and return the log's number and head."""
        columns = "number, head, fence, holder, status, due_ms"
        number, head, fence, holder, stored_status, due_ms = self._row(db, log, columns)
        if lease is not None and (lease.fence != fence or holder is None):
            raise LeaseLost(log)
        if expected is not None and expected != head:
            raise HeadMoved(log)
        if status is not None and (status.status, status.due_ms) != (stored_status, due_ms):
            db.execute(
                "UPDATE logs SET status = ?, due_ms = ? WHERE number = ?",
                (status.status, status.due_ms, number),
            )
        return number, head

    def _alive(self, log: str, holder: str | None) -> bool:
        if holder == self._holders.own:
            return log in self._held
        return holder is not None and self._holders.alive(holder)

    def _forget(self, lease: Lease) -> None:
        if self._held.get(lease.log) == lease:
            del self._held[lease.log]

    def _disown(self, log: str, leases: Sequence[Lease]) -> None:
        """Free a lease that may still name this process, so that others can run the log."""

        def free(db: Db) -> None:
            held = self._held.get(log)
            if held is None or any(held is lease for lease in leases):  # not taken anew
                self._held.pop(log, None)
                query = "UPDATE logs SET holder = NULL WHERE id = ? AND holder = ?"
                db.execute(query, (log, self._holders.own))

        def retry(freeing: asyncio.Future[None]) -> None:
            if freeing.exception():
                freeing.get_loop().call_later(DISOWN_RETRY_S, self._disown, log, leases)

        with contextlib.suppress(StoreError):  # it is closed, which frees them all
            self._writer.submit(free).add_done_callback(retry)

    async def _on_disk(self, action: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(action)
        except (OSError, sqlite3.Error) as error:
            self._writer.failed_at = time.monotonic()
            raise explain(error, self._path) from error

    def _committed(self, saved: bool) -> None:
        grown, self._grown = self._grown, []
        self._announce(grown if saved else ())

    def _poll(self, db: Db) -> None:
        self._scrubber.resume_if_owed(db)
        if logs := self._watched():
            # As one row, since each row means waiting for a busy event loop to give up the GIL.
            query = f"SELECT json_group_object(id, head) FROM logs WHERE id {IN_LIST}"
            (heads,) = db.execute(query, (ListParam(logs),)).fetchall()[0]
            self._announce(msgspec.json.decode(heads).items())


def _require_file(path: Path, create: bool) -> None:
    if path.is_dir():
        raise StoreError(f"{path} is a folder. Name a file in it, such as {path / 'perdure.db'}.")
    if not create and not (path.exists() and path.stat().st_size):
        raise NotFound(f"There is no store at {path} yet. Run an agent first, or check --store.")
    path.parent.mkdir(parents=True, exist_ok=True)

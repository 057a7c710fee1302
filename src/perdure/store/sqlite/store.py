"""The store contract on SQLite."""

import asyncio
import contextlib
import hashlib
import secrets
import sqlite3
import threading
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from perdure.core.event import Event, Record, Source, decode
from perdure.core.log import HeadMoved, KeyTaken, LogInfo, Match
from perdure.errors import NotFound, StoreError
from perdure.store.contract import Erasure, Lease, LeaseLost, Reach, Standing, Store, now_ms
from perdure.store.objects import ObjectFolder
from perdure.store.sqlite import erasure, schema
from perdure.store.sqlite.faults import explain
from perdure.store.sqlite.holders import Holders
from perdure.store.sqlite.index import Index
from perdure.store.sqlite.rows import as_rows, copy_prefix, insert
from perdure.store.sqlite.schema import LAST_SEQ
from perdure.store.sqlite.threads import Reader, Writer

T = TypeVar("T")
Db = sqlite3.Connection

_LOGS = (
    "SELECT id, kind, owner, name, agent, status, due_ms, head, created_ms, updated_ms, parent, "
    "holder FROM logs WHERE owner IS NOT NULL"
)
_EVENTS = "SELECT seq, at_ms, type, version, ignorable, control, content FROM events"
_CREATE = (
    "INSERT INTO logs (id, kind, owner, name, agent, created_ms, updated_ms, parent) "
    "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7)"
)


class SqliteStore(Store):
    """Opening blocks on the disk; every other call leaves the event loop free."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self._path = path = path.expanduser().resolve()  # lock files must not depend on an alias
        self.location = str(path)
        with contextlib.ExitStack() as undo:
            try:
                _require_file(path, create)
                writing = undo.enter_context(contextlib.closing(schema.connect(path)))
                schema.prepare(writing, path)
                owes_scrub = erasure.is_owed(writing)
                reading = schema.connect(path)
            except (sqlite3.Error, OSError) as error:
                raise explain(error, path) from error
            undo.pop_all()
        self._objects = ObjectFolder(path.with_name(f"{path.name}-objects"))
        if owes_scrub:
            erasure.scrub(path, self._objects)
        self._holders = Holders(path.with_name(f"{path.name}-locks"))
        self._held: dict[str, Lease] = {}
        self._watchers: dict[str, list[Callable[[int], None]]] = {}
        self._watching = threading.Lock()
        self._heads: dict[str, int] = {}  # of watched logs, as last announced
        self._grown: list[tuple[str, int]] = []  # by the transaction under way
        self._writer = Writer(writing, path, self._announce_commit)
        self._reader = Reader(reading, path, self._poll)
        self._index = Index(self._reader, self._writer, self._objects.get)

    async def open_log(
        self,
        kind: str,
        owner: str,
        name: str,
        *,
        agent: str = "",
        parent: str = "",
        beside: str = "",
    ) -> LogInfo:
        def create(db: Db) -> LogInfo:
            if parent or beside:
                self._row(db, parent or beside)
            db.execute(
                f"{_CREATE} ON CONFLICT (kind, owner, name) "
                "DO UPDATE SET agent = ?5 WHERE agent = ''",
                (secrets.token_hex(12), kind, owner, name, agent, now_ms(), parent),
            )
            return self._logs(db, "AND kind = ? AND owner = ? AND name = ?", kind, owner, name)[0]

        found = await self.find_log(kind, owner, name)
        return found if found and (found.agent or not agent) else await self._writer.submit(create)

    async def find_log(self, kind: str, owner: str, name: str) -> LogInfo | None:
        found = await self._query("AND kind = ? AND owner = ? AND name = ?", kind, owner, name)
        return found[0] if found else None

    async def list_logs(
        self, *, kind: str | None = None, owner: str | None = None, limit: int | None = None
    ) -> list[LogInfo]:
        given = {k: v for k, v in (("kind", kind), ("owner", owner)) if v is not None}
        where = "".join(f"AND {column} = ? " for column in given)
        order = "ORDER BY updated_ms DESC, number DESC LIMIT ?"
        return await self._query(where + order, *given.values(), -1 if limit is None else limit)

    async def page_logs(
        self, kind: str, owner: str, after: tuple[int, str] | None, limit: int
    ) -> list[LogInfo]:
        clause = (
            "AND kind = ? AND owner = ? AND head AND parent = '' AND (updated_ms, id) < (?, ?) "
            "ORDER BY updated_ms DESC, id DESC LIMIT ?"
        )
        return await self._query(clause, kind, owner, *(after or (2**62, "")), limit)

    async def busy_logs(self, kind: str, owner: str | None) -> list[LogInfo]:
        clause = "AND owner = ?2 " * bool(owner) + "AND status != 'idle' AND kind = ?1"
        return await self._query(clause, *filter(None, (kind, owner)))

    async def owed(
        self, agent: str | None, by_ms: int, *, owner: str | None = None
    ) -> list[LogInfo]:
        clause = "AND due_ms <= ?2 AND owner = coalesce(?3, owner) AND parent = '' ORDER BY due_ms"
        return await self._query("AND agent = ?1 " * bool(agent) + clause, agent, by_ms, owner)

    def append(
        self,
        log: str,
        events: Sequence[Event],
        *,
        expected_head: int | None = None,
        lease: Lease | None = None,
        standing: Standing | None = None,
        at_ms: int | None = None,
    ) -> Awaitable[int]:
        at = now_ms() if at_ms is None else at_ms
        rows = as_rows(events, at)

        def write(db: Db) -> int:
            number, head = self._guard(db, log, lease, expected_head, standing)
            head = insert(db, log, number << 32 | head, events, rows, at)
            self._grown.append((log, head))
            return head

        return self._writer.submit(write)

    async def copy_log(
        self, source: LogInfo, through: int, name: str, events: Sequence[Event]
    ) -> LogInfo:
        def copy(db: Db) -> LogInfo:
            old, log, at = self._number(db, source.id), secrets.token_hex(12), now_ms()
            try:
                db.execute(_CREATE, (log, source.kind, source.owner, name, source.agent, at, ""))
            except sqlite3.IntegrityError:
                raise KeyTaken(name) from None
            new = self._number(db, log)
            copy_prefix(db, (old, source.id), (new, log), through)
            insert(db, log, new << 32 | through, events, as_rows(events, at), at)
            return self._logs(db, "AND number = ?", new)[0]

        return await self._writer.submit(copy)

    async def read(self, log: str, after: int = 0, *, limit: int | None = None) -> list[Record]:
        def read(db: Db) -> list[Record]:
            base = self._number(db, log) << 32
            last = LAST_SEQ if limit is None else min(after + limit, LAST_SEQ)
            rows = db.execute(
                f"{_EVENTS} WHERE place > ? AND place <= ? ORDER BY place",
                (base + after, base + last),
            ).fetchall()
            return [self._record(*row) for row in rows]

        return await self._reader.submit(read)

    async def find(self, log: str, key: str) -> Record | None:
        def find(db: Db) -> Record | None:
            query = f"{_EVENTS} WHERE log = ? AND key = ?"
            row = db.execute(query, (self._number(db, log), key)).fetchone()
            return row and self._record(*row)

        return await self._reader.submit(find)

    async def search(
        self, kind: str, owner: str, query: str, *, log: str | None = None, limit: int = 10
    ) -> list[Match]:
        return await self._index.search(kind, owner, query, log, limit)

    async def head(self, log: str) -> int:
        return await self._reader.submit(lambda db: self._row(db, log)[1])

    def watch(self, log: str, on_head: Callable[[int], None]) -> Callable[[], None]:
        def unwatch() -> None:
            with self._watching:
                self._watchers[log].remove(on_head)
                if not self._watchers[log]:
                    del self._watchers[log]
                    self._heads.pop(log, None)

        with self._watching:
            self._watchers.setdefault(log, []).append(on_head)
        return unwatch

    async def acquire(self, log: str) -> Lease | None:
        def take(db: Db) -> Lease | None:
            number, _, fence, holder, *_ = self._row(db, log)
            if self._alive(log, holder):
                return None
            self._holders.announce()
            db.execute(
                "UPDATE logs SET fence = ?, holder = ? WHERE number = ?",
                (fence + 1, self._holders.own, number),
            )
            self._held[log] = lease = Lease(log, fence + 1)
            taken.append(lease)
            return lease

        taken: list[Lease] = []
        # A waiter asks again and again, and should not take the write lock to hear "no".
        if await self._reader.submit(lambda db: self._alive(log, self._row(db, log)[3])):
            return None
        try:
            return await self._writer.submit(take)
        except BaseException:  # failed or cancelled: nobody will release what `take` holds
            self._writer.submit(lambda db: self._forget(*taken)).cancel()
            raise

    async def release(
        self, lease: Lease, *, expected_head: int | None = None, standing: Standing | None = None
    ) -> None:
        def give_up(db: Db) -> None:
            number, _ = self._guard(db, lease.log, lease, expected_head, standing)
            db.execute("UPDATE logs SET holder = NULL WHERE number = ?", (number,))

        kept = False
        try:
            await self._writer.submit(give_up)
        except HeadMoved:
            kept = True
            raise
        except LeaseLost:
            pass
        finally:
            if not kept:  # also when the disk is full, so that this process can take it again
                self._forget(lease)

    async def derived_from(self, source: Source) -> list[tuple[str, int]]:
        query = (
            "SELECT DISTINCT logs.id, place & 0xffffffff FROM sources "
            "JOIN logs ON logs.number = place >> 32 "
            "WHERE sources.log = ? AND first <= ? AND last >= ? ORDER BY place"
        )
        values = (source.log, source.last, source.first)
        return await self._reader.submit(lambda db: db.execute(query, values).fetchall())

    async def erase(self, wanted: Erasure, *, dry_run: bool = False) -> Reach:
        def erase(db: Db) -> Reach:
            plan = erasure.plan(db, wanted)
            infos = {
                n: self._logs(db, "AND number = ?", n)[0] for n in (*plan.dropped, *plan.blanked)
            }
            blanked = [(infos[n], [r[seq] for seq in sorted(r)]) for n, r in plan.blanked.items()]
            if not dry_run:
                self._grown += erasure.carry_out(db, wanted.owner, plan)
            return Reach([infos[n] for n in plan.dropped], blanked, len(plan.objects))

        return await self._writer.submit(erase)

    async def scrub(self) -> str:
        return await asyncio.to_thread(erasure.scrub, self._path, self._objects)

    async def put_snapshot(self, log: str, fingerprint: str, data: bytes, head: int) -> None:
        def put(db: Db) -> None:
            db.execute(
                "INSERT OR REPLACE INTO snapshots SELECT number, ?, ? FROM logs "
                "WHERE id = ? AND owner IS NOT NULL AND erased_at <= ?",
                (fingerprint, data, log, head),
            )

        await self._writer.submit(put)

    async def get_snapshot(self, log: str) -> tuple[str, bytes] | None:
        def get(db: Db) -> tuple[str, bytes] | None:
            query = "SELECT fingerprint, data FROM snapshots WHERE log = ?"
            row = db.execute(query, (self._number(db, log),)).fetchone()
            return row and (row[0], bytes(row[1]))

        return await self._reader.submit(get)

    async def put_object(self, data: bytes, log: str) -> str:
        def claim(db: Db) -> None:
            values = (digest, self._number(db, log) << 32)
            db.execute("INSERT OR IGNORE INTO object_refs VALUES (?, ?)", values)

        def put() -> None:
            self._objects.put(digest, data)
            # In this thread, since dropping the log also cancels whoever waits for it.
            with contextlib.closing(schema.connect(self._path)) as db:
                query = "SELECT 1 FROM logs WHERE id = ? AND owner IS NULL"
                if dropped := db.execute(query, (log,)).fetchone():
                    erasure.owe_scrub(db, [digest])
            if dropped:
                erasure.scrub(self._path, self._objects)

        digest = await asyncio.to_thread(lambda: hashlib.sha256(data).hexdigest())
        await self._writer.submit(claim)
        await self._on_disk(put)
        return digest

    async def get_object(self, digest: str) -> bytes:
        return await self._on_disk(lambda: self._objects.get(digest))

    async def check(self) -> list[str]:
        def check(db: Db) -> list[str]:
            faults = [row[0] for row in db.execute("PRAGMA integrity_check") if row[0] != "ok"]
            for kind, name, head, count, last in db.execute(
                "SELECT kind, name, head, count(place), coalesce(max(seq), 0) FROM logs "
                "LEFT JOIN events ON place BETWEEN number << 32 AND number << 32 | 0xffffffff "
                "WHERE owner IS NOT NULL GROUP BY number"
            ).fetchall():
                if not head == count == last:
                    faults.append(f"{kind} {name!r} has {count} events, and its head is {head}")
            if erasure.is_owed(db):
                faults.append("An erasure has left bytes in the files. Run `perdure forget` again.")
            named = "SELECT DISTINCT digest FROM object_refs WHERE place & 0xffffffff"
            for (digest,) in db.execute(named).fetchall():
                try:
                    self._objects.get(digest)
                except StoreError as error:
                    faults.append(str(error))
            return faults

        return await self._reader.submit(check)

    async def close(self) -> None:
        def first() -> None:
            self._reader.join()  # so that the writer, closing last, folds the WAL into the file
            self._holders.close()

        if not self._writer.closed:
            self._reader.close()
            await self._writer.close(first)

    def _row(self, db: Db, log: str) -> tuple[int, int, int, str | None, str, int | None]:
        row: tuple[int, int, int, str | None, str, int | None] | None = db.execute(
            "SELECT number, head, fence, holder, status, due_ms FROM logs "
            "WHERE id = ? AND owner IS NOT NULL",
            (log,),
        ).fetchone()
        if row is None:
            raise NotFound(f"That thread or memory is not in {self._path}: it has been erased.")
        return row

    def _number(self, db: Db, log: str) -> int:
        return self._row(db, log)[0]

    def _guard(
        self, db: Db, log: str, lease: Lease | None, expected: int | None, standing: Standing | None
    ) -> tuple[int, int]:
        """Check a write's conditions, set the standing, and return the log's number and head."""
        number, head, fence, holder, status, due_ms = self._row(db, log)
        if lease is not None and (lease.fence != fence or holder is None):
            raise LeaseLost(log)
        if expected is not None and expected != head:
            raise HeadMoved(log)
        if standing is not None and (standing.status, standing.due_ms) != (status, due_ms):
            db.execute(
                "UPDATE logs SET status = ?, due_ms = ? WHERE number = ?",
                (standing.status, standing.due_ms, number),
            )
        return number, head

    def _alive(self, log: str, holder: str | None) -> bool:
        if holder == self._holders.own:
            return log in self._held
        return holder is not None and self._holders.alive(holder)

    def _forget(self, *leases: Lease) -> None:
        for lease in leases:
            if self._held.get(lease.log) == lease:
                del self._held[lease.log]

    def _logs(self, db: Db, clause: str, *values: object) -> list[LogInfo]:
        rows: list[Any] = db.execute(f"{_LOGS} {clause}", values).fetchall()
        infos: list[Any] = [[*row[:-1], self._alive(row[0], row[-1])] for row in rows]
        return [LogInfo(*info) for info in infos]

    def _query(self, clause: str, *values: object) -> Awaitable[list[LogInfo]]:
        return self._reader.submit(lambda db: self._logs(db, clause, *values))

    def _record(self, seq: int, at_ms: int, name: str, *stored: Any) -> Record:
        try:
            return Record(seq, at_ms, decode(name, *stored))
        except (msgspec.DecodeError, TypeError, UnicodeError) as error:
            raise StoreError(
                f"The {name} event at position {seq} in {self._path} is damaged ({error}). "
                "Restore the store from a backup."
            ) from error

    async def _on_disk(self, action: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(action)
        except (OSError, sqlite3.Error) as error:
            raise explain(error, self._path) from error

    def _announce_commit(self) -> None:
        grown, self._grown = self._grown, []
        for log, head in grown:
            self._announce(log, head)

    def _poll(self, db: Db) -> None:
        with self._watching:
            logs = msgspec.json.encode(list(self._watchers)).decode()
        if logs != "[]":
            # As one row, since each row means waiting for a busy event loop to give up the GIL.
            (heads,) = db.execute(
                "SELECT json_group_object(id, head) FROM logs "
                "WHERE id IN (SELECT value FROM json_each(?))",
                (logs,),
            ).fetchall()[0]
            for log, head in msgspec.json.decode(heads).items():
                if head != self._heads.get(log):
                    self._announce(log, head)

    def _announce(self, log: str, head: int) -> None:
        with self._watching:
            if log in self._watchers and head != self._heads.get(log):
                self._heads[log] = head
                for on_head in self._watchers[log]:
                    on_head(head)


def _require_file(path: Path, create: bool) -> None:
    if path.is_dir():
        raise StoreError(f"{path} is a folder. Name a file in it, such as {path / 'perdure.db'}.")
    if not create and not (path.exists() and path.stat().st_size):
        raise NotFound(f"There is no store at {path} yet. Run an agent first, or check --store.")
    path.parent.mkdir(parents=True, exist_ok=True)

"""Implements the part of the store contract that is the same on both databases."""

import asyncio
import secrets
import threading
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar, cast

import msgspec

from perdure.core.event import Event, Record, decode
from perdure.core.log import KeyTaken, LogInfo, Match
from perdure.core.meaning import STORE_MEANING, Meaning
from perdure.errors import NotFound, StoreError
from perdure.store.aggregate import AggregateCache
from perdure.store.contract import SHORT_READ, BacklogCount, Derivation, Erasure, Place, Store
from perdure.store.sql import erasure as erasing
from perdure.store.sql.db import (
    CONTENT,
    IN_LIST,
    LAST_SEQ,
    Db,
    DbExecutor,
    ListParam,
    Name,
    Unsynced,
    value_of,
)
from perdure.store.sql.erasure import OWNED
from perdure.store.sql.index import SearchIndex
from perdure.store.sql.rows import as_rows, copy_prefix, insert
from perdure.store.sql.scrub import Scrubber
from perdure.system.clock import END_OF_TIME_MS, now_ms

T = TypeVar("T")

RECENT_FAILURE_S = 5.0  # for this long after a write has failed, the store is not called writable

_LOGS = (
    f"SELECT id, kind, {value_of('owner_text')}, coalesce({value_of('name_text')}, ''), agent, "
    "status, due_ms, head, created_ms, updated_ms, parent, {holder} FROM logs"
)
# This gives one row of nulls if the log has no such event, and no row if there is no such log.
_EVENTS = (
    f"SELECT seq, at_ms, type, version, ignorable, control, {CONTENT} FROM logs LEFT JOIN events "
    "ON {} WHERE id = ?1 AND status != 'erased'"
)
_FIND = _EVENTS.format("log = number AND key = ?2")
_BETWEEN = "place > number << 32 | ?2 AND place <= number << 32 | ?3"
_READ = _EVENTS.format(_BETWEEN) + " ORDER BY place"
_FIND_ALL = _EVENTS.format(f"{_BETWEEN} AND type {IN_LIST}") + " ORDER BY place"
_CREATE = (
    "INSERT INTO logs (id, kind, owner, name, agent, created_ms, updated_ms, parent) "
    "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7) ON CONFLICT (kind, owner, name) DO NOTHING"
)
_UNFINISHED = (
    "An erasure is unfinished, so some of its bytes are still stored. Any process that has the "
    "store open keeps trying to finish it."
)
_NAMED = "AND kind = ? AND owner = ? AND name = ?"


class SqlStore(Store):
    """The base of both back ends. Opening one blocks, and no other call waits for a lock or a sync.

    Args:
        reader: Runs queries.
        writer: Runs transactions.
    """

    _holder = "holder"  # the SQL expression whose value is passed to `_alive`
    _scrubber: Scrubber

    def __init__(self, reader: DbExecutor, writer: DbExecutor) -> None:
        self._reader, self._writer = reader, writer
        self._index = SearchIndex(reader, writer, self._object)
        self._watchers: dict[str, list[Callable[[int], None]]] = {}
        self._watching = threading.Lock()
        self._heads: dict[str, int] = {}  # of watched logs, as last announced
        self._catalogue = _LOGS.format(holder=self._holder)
        self._shared: dict[Callable[[], Any], Any] = {}

    def share(self, value: object) -> None:
        self._shared[type(value)] = value

    def shared(self, make: Callable[[], T]) -> T:
        if make not in self._shared:
            self._shared.setdefault(make, make())  # if two threads race, the first one wins
        return cast(T, self._shared[make])

    @abstractmethod
    def _alive(self, log: str, holder: str | None) -> bool:
        """Return whether `holder` is a live process that holds the lease on `log`."""

    @abstractmethod
    def _object(self, digest: str) -> bytes:
        """Return an object, as `get_object` does, but blocking."""

    @abstractmethod
    def _free(self, db: Db, digests: Collection[str], dropped: Collection[str]) -> None:
        """Finish an erasure's transaction, which took a reference from each of these `digests`.

        `dropped` has the ids of the logs that it dropped.
        """

    @abstractmethod
    def _erasing(self, erase: Callable[[Db], tuple[T, list[tuple[str, int]]]]) -> Awaitable[T]:
        """Run `erase` in a transaction, and announce the heads that it returns."""

    @abstractmethod
    def _own_faults(self, db: Db) -> list[str]:
        """Return the faults that only this back end can check for."""

    def _look_up(self, operation: Callable[[Db], T]) -> Awaitable[T]:
        """Run a query that reads a few rows by an index. A back end may have a cheaper way."""
        return self._reader.submit(operation)

    def _require_no_recent_failure(self, failed_at: float) -> None:
        """Raise if a write has just failed, since a nearly full disk may pass a trial write."""
        if time.monotonic() < failed_at + RECENT_FAILURE_S:
            raise StoreError(f"A write to the store {self.location} has just failed.")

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
                self._number(db, parent or beside)
            _create(db, kind, owner, name, agent, parent)
            named = (kind, Name(owner), Name(name))
            db.execute(f"UPDATE logs SET agent = ? WHERE agent = '' {_NAMED}", (agent, *named))
            return self._logs(db, _NAMED, *named)[0]

        found = await self.find_log(kind, owner, name)
        if found and (found.agent or not agent):
            return found
        return await self._writer.submit(Unsynced(create))  # it holds nothing yet

    async def find_log(self, kind: str, owner: str, name: str) -> LogInfo | None:
        found = await self._look_up(
            lambda db: self._logs(db, _NAMED, kind, Name(owner), Name(name))
        )
        return found[0] if found else None

    async def get_log(self, log: str) -> LogInfo:
        if not (found := await self._look_up(lambda db: self._logs(db, "AND id = ?", log))):
            raise self._gone()
        return found[0]

    async def list_logs(
        self, *, kind: str | None = None, owner: str | None = None, limit: int | None = None
    ) -> list[LogInfo]:
        order = "ORDER BY updated_ms DESC, number DESC LIMIT ?"
        return await self._having(order, 2**62 if limit is None else limit, kind=kind, owner=owner)

    async def page_logs(
        self, kind: str, owner: str, after: tuple[int, str] | None, limit: int
    ) -> list[LogInfo]:
        clause = (
            "AND head > 0 AND parent = '' AND (updated_ms, id) < (?, ?) "
            "ORDER BY updated_ms DESC, id DESC LIMIT ?"
        )
        return await self._having(
            clause, *(after or (END_OF_TIME_MS, "")), limit, kind=kind, owner=owner
        )

    async def busy_logs(self, kind: str, owner: str | None) -> list[LogInfo]:
        return await self._having("AND status != 'idle'", kind=kind, owner=owner or None)

    async def owed(
        self, agent: str | None, by_ms: int, *, owner: str | None = None, kind: str | None = None
    ) -> list[LogInfo]:
        # The first test follows from the second, and lets SQLite use the index `logs_unfinished`.
        clause = "AND due_ms IS NOT NULL AND due_ms <= ? AND parent = '' ORDER BY due_ms"
        return await self._having(clause, by_ms, agent=agent or None, owner=owner, kind=kind)

    async def backlog(self, kind: str, by_ms: int) -> list[BacklogCount]:
        query = (
            "SELECT agent, due_ms > ?2, holder, held, count(*), "
            "min(CASE WHEN due_ms BETWEEN updated_ms AND ?2 THEN due_ms ELSE updated_ms END) FROM ("
            f"SELECT agent, due_ms, updated_ms, {self._holder} AS holder, "
            "CASE WHEN holder IS NOT NULL THEN id END AS held "
            "FROM logs WHERE due_ms IS NOT NULL AND kind = ?1 AND parent = ''"
            ") AS owed GROUP BY 1, 2, 3, 4"
        )

        def count(db: Db) -> list[BacklogCount]:
            found = []
            for agent, later, holder, log, *rest in db.execute(query, (kind, by_ms)).fetchall():
                waits = "scheduled" if later else "queued"
                found.append(
                    BacklogCount(agent, "running" if self._alive(log, holder) else waits, *rest)
                )
            return found

        return await self._reader.submit(count)

    async def copy_log(
        self, source: LogInfo, through: int, name: str, events: Sequence[Event]
    ) -> LogInfo:
        log = secrets.token_hex(12)

        def copy(db: Db) -> LogInfo:
            old = self._number(db, source.id)
            if _create(db, source.kind, source.owner, name, source.agent, "", log):
                new = self._number(db, log)
                # The new events go first, since they may be refused. See `Db.erasable`.
                head = insert(db, log, new << 32 | through, events, as_rows(events, now_ms()))
                copy_prefix(db, (old, source.id), (new, log), through)
                db.execute("UPDATE logs SET head = ? WHERE number = ?", (head, new))
            if not (made := self._logs(db, "AND id = ?", log)):
                raise KeyTaken(name)
            return made[0]

        return await self._writer.submit(copy)

    async def read(self, log: str, after: int = 0, *, limit: int | None = None) -> list[Record]:
        first = max(0, min(after, LAST_SEQ))
        last = LAST_SEQ if limit is None else max(0, min(after + limit, LAST_SEQ))
        run = self._look_up if last - first <= SHORT_READ else self._reader.submit
        return await run(lambda db: self._records(db, _READ, log, first, last))

    async def find(self, log: str, key: str) -> Record | None:
        found = await self._look_up(lambda db: self._records(db, _FIND, log, key))
        return found[0] if found else None

    async def find_all(self, log: str, types: Sequence[str], after: int = 0) -> list[Record]:
        values = (log, after, LAST_SEQ, ListParam(types))
        return await self._reader.submit(lambda db: self._records(db, _FIND_ALL, *values))

    async def search(
        self,
        kind: str,
        owner: str,
        query: str,
        *,
        log: str | None = None,
        limit: int = 10,
        meaning: Meaning = STORE_MEANING,
    ) -> list[Match]:
        meaning = meaning._replace(embedder=meaning.embedder or self.embedder)
        cache = self.shared(AggregateCache).vectors
        return await self._index.search(kind, owner, query, log, limit, meaning, cache)

    async def head(self, log: str) -> int:
        return await self._look_up(lambda db: int(self._row(db, log, "head")[0]))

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

    async def wake_on_change(self, log: str, head: int, waiter: str) -> bool:
        def register(db: Db) -> bool:
            db.lock_owners([log, waiter])
            # This locks the row, so the status cannot change before the wait is committed.
            waiting = (
                "UPDATE logs SET fence = fence WHERE id = ? AND head = ? AND status = 'waiting'"
            )
            if not db.execute(waiting, (log, head)).rowcount:
                return False
            db.execute("INSERT INTO waits VALUES (?, ?) ON CONFLICT DO NOTHING", (log, waiter))
            return True

        return await self._writer.submit(register)

    async def waiters(self, logs: Collection[str]) -> list[tuple[str, str]]:
        query = f"SELECT log, waiter FROM waits WHERE log {IN_LIST}"
        return await self._reader.submit(
            lambda db: db.execute(query, (ListParam(logs),)).fetchall()
        )

    async def idle_logs(self, kind: str, before_ms: int, after: str, limit: int) -> list[LogInfo]:
        # Follow-up work that has been due for the whole period will never run, so it keeps no log.
        clause = (
            "AND id > ? AND kind || '' = ? AND parent = '' AND status IN ('idle', 'failed') "
            "AND updated_ms < ? AND coalesce(due_ms, 0) < ? ORDER BY id LIMIT ?"
        )
        return await self._query(clause, after, kind, before_ms, before_ms, limit)

    async def logs_by_id(self, logs: Collection[str]) -> list[LogInfo]:
        return await self._reader.submit(lambda db: self._with_deleted(db, logs))

    async def with_children(self, owner: str, logs: Collection[str] | None) -> list[LogInfo]:
        return await self._reader.submit(
            lambda db: self._with_deleted(db, erasing.with_children(db, owner, logs))
        )

    async def derivations(
        self, logs: Collection[str], events: Collection[Place]
    ) -> list[Derivation]:
        return await self._reader.submit(lambda db: erasing.derivations(db, logs, events))

    async def records_at(self, places: Collection[Place]) -> dict[Place, Record]:
        return await self._reader.submit(lambda db: erasing.records_at(db, places))

    async def erase(self, erasure: Erasure, *, dry_run: bool = False) -> int:
        def erase(db: Db) -> tuple[int, list[tuple[str, int]]]:
            erasing.require_current(db, erasure)
            freed = erasing.count_freed_objects(db, erasure)
            heads, digests = erasing.carry_out(db, erasure)
            self._free(db, digests, erasure.dropped)
            return freed, heads

        if dry_run:
            return await self._reader.submit(lambda db: erasing.count_freed_objects(db, erasure))
        freed = await self._erasing(erase)
        touched = {*erasure.dropped, *(place.log for place in erasure.changes)}
        self.shared(AggregateCache).discard(touched)
        return freed

    async def scrub(self) -> str:
        return await asyncio.to_thread(self._scrubber.run)

    async def scrub_is_owed(self) -> bool:
        return await self._reader.submit(self._scrubber.is_owed)

    async def put_snapshot(self, log: str, fingerprint: str, data: bytes, head: int) -> None:
        def put(db: Db) -> None:
            db.lock_owners([log])
            query = "SELECT number FROM logs WHERE id = ? AND status != 'erased' AND erased_at <= ?"
            for (number,) in db.execute(query, (log, head)).fetchall():
                with db.erasable([data]) as (stored,):
                    db.execute(
                        "INSERT INTO snapshots VALUES (?, ?, ?) ON CONFLICT (log) "
                        "DO UPDATE SET fingerprint = excluded.fingerprint, data = excluded.data",
                        (number, fingerprint, stored),
                    )

        await self._writer.submit(put)

    async def get_snapshot(self, log: str) -> tuple[str, bytes] | None:
        own = "(SELECT {} FROM snapshots WHERE log = number)"
        columns = f"{own.format('fingerprint')}, {own.format(value_of('data'))}"
        fingerprint, data = await self._reader.submit(lambda db: self._row(db, log, columns))
        return None if data is None else (fingerprint, bytes(data))

    async def check(self) -> list[str]:
        def check(db: Db) -> tuple[list[str], list[Any]]:
            faults = self._own_faults(db)
            if self._scrubber.is_owed(db):
                faults.append(_UNFINISHED)
            for kind, name, head, count, last in db.execute(
                f"SELECT kind, {value_of('name_text')}, head, count(place), "
                "coalesce(max(seq), 0) FROM logs "
                "LEFT JOIN events ON place BETWEEN number << 32 AND number << 32 | 4294967295 "
                "WHERE status != 'erased' GROUP BY number"
            ).fetchall():
                if not head == count == last:
                    faults.append(f"{kind} {name!r} has {count} events, and its head is {head}")
            named = "SELECT DISTINCT digest FROM object_refs WHERE place & 4294967295 > 0"
            return faults, db.execute(named).fetchall()

        faults, digests = await self._reader.submit(check)
        for (digest,) in digests:
            try:
                await self.get_object(digest)
            except StoreError as error:
                faults.append(str(error))
        return faults

    def _row(self, db: Db, log: str, columns: str) -> Any:
        query = f"SELECT {columns} FROM logs WHERE id = ? AND status != 'erased'"
        if (row := db.execute(query, (log,)).fetchone()) is None:
            raise self._gone()
        return row

    def _number(self, db: Db, log: str) -> int:
        """Return the number of `log`, which no erasure can drop until the transaction ends."""
        db.lock_owners([log])
        return int(self._row(db, log, "number")[0])

    def _gone(self) -> NotFound:
        return NotFound(f"That thread or memory is not in {self.location}: it has been erased.")

    def _logs(self, db: Db, clause: str, *values: object) -> list[LogInfo]:
        # Tombstones are left out by status, as a test of the owner leads to the wrong index.
        return self._log_rows(db, f"status != 'erased' {clause}", *values)

    def _with_deleted(self, db: Db, logs: Collection[str]) -> list[LogInfo]:
        where = f"id {IN_LIST} AND {OWNED} ORDER BY number"
        return self._log_rows(db, where, ListParam(logs))

    def _log_rows(self, db: Db, where: str, *values: object) -> list[LogInfo]:
        rows = db.execute(f"{self._catalogue} WHERE {where}", values).fetchall()
        infos: list[Any] = [[*row[:-1], self._alive(row[0], row[-1])] for row in rows]
        return [LogInfo(*info) for info in infos]

    def _query(self, clause: str, *values: object) -> Awaitable[list[LogInfo]]:
        return self._reader.submit(lambda db: self._logs(db, clause, *values))

    def _having(
        self, clause: str, *values: object, **equal: str | None
    ) -> Awaitable[list[LogInfo]]:
        given = {column: value for column, value in equal.items() if value is not None}
        if "owner" in given:
            given["owner"] = Name(given["owner"])
        where = "".join(f"AND {column} = ? " for column in given)
        return self._query(where + clause, *given.values(), *values)

    def _records(self, db: Db, query: str, *values: object) -> list[Record]:
        if not (rows := db.execute(query, values).fetchall()):
            raise self._gone()
        records: list[Record] = []
        try:
            for seq, at_ms, name, version, ignorable, control, content in (
                rows if rows[0][0] else ()
            ):
                records.append(
                    Record(seq, at_ms, decode(name, version, ignorable, control, content))
                )
        except (msgspec.DecodeError, TypeError, UnicodeError) as error:
            raise StoreError(
                f"The {name} event at position {seq} in {self.location} is damaged ({error}). "
                "Restore the store from a backup."
            ) from error
        return records

    def _watched(self) -> list[str]:
        with self._watching:
            return list(self._watchers)

    def _announce(self, heads: Iterable[tuple[str, int]]) -> None:
        with self._watching:
            for log, head in heads:
                if log in self._watchers and head > self._heads.get(log, -1):
                    self._heads[log] = head
                    for on_head in self._watchers[log]:
                        on_head(head)


def _create(
    db: Db, kind: str, owner: str, name: str, agent: str, parent: str, id: str = ""
) -> bool:
    """Add a log to the catalogue. Return False if one with this kind, owner and name exists."""
    id = id or secrets.token_hex(12)
    values = (id, kind, Name(owner), Name(name), agent, now_ms(), parent)
    if not db.execute(_CREATE, values).rowcount:
        return False
    (number,) = db.execute("SELECT number FROM logs WHERE id = ?", (id,)).fetchone()
    db.keep_names(number, owner, name)
    return True

"""The database interface that the shared SQL uses. Parameters are written as in SQLite: ? or ?1.

An event's `place` packs its log's number and its position, so that a log is one range of a key.

SQLite leaves stale copies of rows that it moves between pages, so a value that must be erasable is
never in an ordinary row there. One that is read back is kept apart, through `Db.erasable` and
`value_of`. One that is looked up is a `Name`, of which the row holds only a hash. On PostgreSQL
both are plain columns.
"""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, Protocol, TypeVar

from perdure.system.concurrency import resolve_future

T = TypeVar("T")

LAST_SEQ = 0xFFFFFFFF
IN_LIST = "IN (SELECT value FROM json_each(?))"  # its parameter is a `ListParam`

Row = tuple[Any, ...]
OperationResult = tuple[asyncio.Future[Any], Any, BaseException | None]


class ListParam(str):
    """A list of numbers or plain ASCII names, passed as the one parameter of `IN_LIST`."""

    def __new__(cls, values: Iterable[int | str]) -> "ListParam":
        return super().__new__(cls, json.dumps([*values]))


class Name(str):
    """A user's or a log's name, passed as a parameter for the column `owner` or `name`."""

    def __conform__(self, _: object) -> bytes:
        """Return the hash that SQLite stores in its place. The sqlite3 module calls this."""
        return hashlib.blake2b(self.encode(errors="surrogatepass"), digest_size=16).digest()


def value_of(column: str) -> str:
    """Return the SQL that reads an erasable `column`.

    The text of the names `owner` and `name` is read as `owner_text` and `name_text`.
    """
    return f"(SELECT value FROM erasable WHERE erasable.number = {column})"


CONTENT = value_of("content")


class Unsynced(Generic[T]):
    """Marks a write that a power cut may undo, because recovery would make it again.

    SQLite then spares it a sync. The next ordinary commit makes it durable, since the WAL is in
    order.
    """

    def __init__(self, operation: "Callable[[Db], T]") -> None:
        self._operation = operation

    def __call__(self, db: "Db") -> T:
        return self._operation(db)


class Cursor(Protocol):
    """The result of a query, as both database drivers give it."""

    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Db(Protocol):
    """A blocking connection to either database."""

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Cursor:
        """Run `query` with `values` as its parameters."""

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> object:
        """Run `query` once for each of `rows`."""

    def stream(self, query: str, values: Sequence[Any]) -> AbstractContextManager[Iterable[Row]]:
        """Return the rows of an ordered `query` lazily, for a caller who may stop early."""

    def snapshot(self) -> AbstractContextManager[object]:
        """Return a context within which all queries see the store as it was at one moment."""

    def erasable(self, values: Sequence[bytes | None]) -> AbstractContextManager[Sequence[object]]:
        """Give what to put in erasable columns for `values`, which are stored as the block ends.

        A write must make its checks inside the block or before it. A value that was stored and
        then rolled back could stay in a free page, where no erasure would find it.
        """

    def keep_names(
        self, log: int, owner: str | None, name: str | None, table: str = "logs"
    ) -> None:
        """Store the text of the names that were just written to `table` for the log `log`."""

    def copy_events(self, first: int, last: int, shift: int) -> None:
        """Copy the events at the places `first` to `last`, each to the place `shift` further on."""

    def lock_owners(self, logs: Collection[str], *, alone: bool = False) -> None:
        """Keep erasures of these logs' owners out until the transaction ends.

        An erasure takes the lock `alone`, which keeps out those owners' other writes.
        """


class DbExecutor(Protocol):
    """Runs operations off the event loop. A writer runs each in a transaction."""

    def submit(self, operation: Callable[[Db], T], /) -> Awaitable[T]:
        """Queue `operation`. It runs even if nobody waits, and again if its connection is lost."""


def deliver(outcomes: list[OperationResult]) -> None:
    """Resolve the futures of `outcomes` from a database thread, waking each event loop once."""
    by_loop: dict[asyncio.AbstractEventLoop, list[OperationResult]] = {}
    for outcome in outcomes:
        by_loop.setdefault(outcome[0].get_loop(), []).append(outcome)
    for loop, own in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(_resolve_all, own)


def _resolve_all(outcomes: list[OperationResult]) -> None:
    for outcome in outcomes:
        resolve_future(*outcome)

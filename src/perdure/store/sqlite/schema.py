"""Defines the SQLite format and its migrations. A file that is not a store is never changed."""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from perdure.errors import StoreError
from perdure.store.sqlite import format_2, format_3, format_4, format_5
from perdure.store.sqlite.connection import SqliteConnection

APPLICATION_ID = 0x50524455  # "PRDU"
BUSY_TIMEOUT_S = 30.0

# Migration n takes a store from format n - 1 to format n. A released one is never edited.
MIGRATIONS: Sequence[Sequence[str]] = (
    (
        """CREATE TABLE logs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            kind TEXT NOT NULL,
            owner TEXT,  -- owner and name are null in the tombstone of a dropped log
            name TEXT,
            agent TEXT NOT NULL,
            status TEXT NOT NULL DEFAULT 'idle',
            due_ms INTEGER,
            head INTEGER NOT NULL DEFAULT 0,
            created_ms INTEGER NOT NULL,
            updated_ms INTEGER NOT NULL,
            fence INTEGER NOT NULL DEFAULT 0,
            holder TEXT,
            parent TEXT NOT NULL DEFAULT '',
            erased_at INTEGER NOT NULL DEFAULT 0,  -- the position of its last ContentErased
            shelf INTEGER NOT NULL DEFAULT 0,  -- the one that has all its events, if any
            UNIQUE (kind, owner, name)
        )""",
        "CREATE INDEX logs_owed ON logs (agent, due_ms) WHERE due_ms IS NOT NULL",
        # Packing (log, seq) into the row id keeps a log together and saves an index per commit.
        """CREATE TABLE events (
            place INTEGER PRIMARY KEY,
            log INTEGER AS (place >> 32),
            seq INTEGER AS (place & 0xffffffff),
            at_ms INTEGER NOT NULL,
            type TEXT NOT NULL,
            version INTEGER NOT NULL,
            ignorable INTEGER NOT NULL,
            erased INTEGER NOT NULL DEFAULT 0,
            key TEXT,
            control BLOB NOT NULL,
            content BLOB
        )""",
        "CREATE UNIQUE INDEX events_key ON events (log, key) WHERE key IS NOT NULL",
        """CREATE TABLE sources (
            log TEXT NOT NULL,
            first INTEGER NOT NULL,
            last INTEGER NOT NULL,
            place INTEGER NOT NULL,
            PRIMARY KEY (log, first, last, place)
        ) WITHOUT ROWID""",
        """CREATE TABLE object_refs (
            digest TEXT NOT NULL,
            place INTEGER NOT NULL,  -- position 0 is a claim, until an event names the object
            PRIMARY KEY (digest, place)
        ) WITHOUT ROWID""",
        """CREATE TABLE snapshots (
            log INTEGER PRIMARY KEY,
            fingerprint TEXT NOT NULL,
            data BLOB NOT NULL
        )""",
        # What erasures still owe
        "CREATE TABLE freed_objects (digest TEXT PRIMARY KEY) WITHOUT ROWID",
        """CREATE TABLE scrubs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            vacuumed INTEGER NOT NULL DEFAULT 0
        )""",
        # The search index. Only a log's first append after a search touches `logs_shelved`.
        "CREATE INDEX logs_shelved ON logs (owner, kind, shelf)",
        """CREATE TRIGGER logs_grown AFTER UPDATE OF head ON logs WHEN new.shelf
            BEGIN UPDATE logs SET shelf = 0 WHERE number = new.number; END""",
        """CREATE TABLE shelves (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            owner TEXT NOT NULL,
            kind TEXT NOT NULL,
            version TEXT NOT NULL,
            batches INTEGER NOT NULL DEFAULT 0,
            passages INTEGER NOT NULL DEFAULT 0,
            UNIQUE (owner, kind, version)
        )""",
        """CREATE TABLE shelf_progress (
            shelf INTEGER NOT NULL,
            log INTEGER NOT NULL,
            batch INTEGER NOT NULL,
            seq INTEGER NOT NULL,
            parts INTEGER NOT NULL,
            passages INTEGER NOT NULL,
            PRIMARY KEY (shelf, log, batch)
        ) WITHOUT ROWID""",
        """CREATE TABLE passages (
            shelf INTEGER NOT NULL,
            id INTEGER NOT NULL,
            batch INTEGER NOT NULL,
            seq INTEGER NOT NULL,
            part INTEGER NOT NULL,
            parts INTEGER NOT NULL,
            start INTEGER NOT NULL,
            stop INTEGER NOT NULL,
            PRIMARY KEY (shelf, id)
        ) WITHOUT ROWID""",
        """CREATE TABLE postings (
            shelf INTEGER NOT NULL,
            term TEXT NOT NULL,
            batch INTEGER NOT NULL,
            total INTEGER NOT NULL,  -- passages with the term, in this batch and all before it
            ids BLOB NOT NULL,
            weights BLOB NOT NULL,
            PRIMARY KEY (shelf, term, batch)
        ) WITHOUT ROWID""",
    ),
    format_2.STATEMENTS,
    format_3.STATEMENTS,
    format_4.STATEMENTS,
    format_5.STATEMENTS,
)


def connect(path: Path) -> SqliteConnection:
    """Open a connection to `path` that starts no transaction by itself."""
    db = sqlite3.connect(
        path,
        BUSY_TIMEOUT_S,
        isolation_level=None,
        check_same_thread=False,
        factory=SqliteConnection,
    )
    db.execute("PRAGMA secure_delete = ON")  # whatever it frees is overwritten with zeros
    db.execute("PRAGMA fullfsync = ON")  # macOS's plain fsync leaves data in the drive's cache
    db.execute("PRAGMA recursive_triggers = ON")  # see `format_3`
    return db


def prepare(db: SqliteConnection, path: Path) -> None:
    """Bring the store or empty file at `path` to the current format. Refuse any other file."""
    version = _format(db, path)
    # SQLite does not wait for this lock, so processes that create a store together must.
    execute_when_free(db, "PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = FULL")
    if version < len(MIGRATIONS):
        db.execute("BEGIN IMMEDIATE")
        with db:
            for statements in MIGRATIONS[_format(db, path) :]:  # another process may be first
                for statement in statements:
                    db.execute(statement)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            if not version:  # a new store has no rows to move
                format_2.move_some(db)
    format_2.finish(db, path)


def _format(db: sqlite3.Connection, path: Path) -> int:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes a file of one byte for an empty database.
    empty = not (application or version or tables) and path.stat().st_size != 1
    if application != APPLICATION_ID and not empty:
        raise not_a_store(path)
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {path} has format {version}, and this Perdure reads up to format "
            f"{len(MIGRATIONS)}. Upgrade Perdure. The store was left unchanged."
        )
    return int(version)


def execute_when_free(db: sqlite3.Connection, statement: str) -> None:
    """Execute `statement`, and try again every few milliseconds while the store is locked."""
    deadline = time.monotonic() + BUSY_TIMEOUT_S
    while True:
        try:
            db.execute(statement)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
        else:
            return


def not_a_store(path: Path) -> StoreError:
    """Return the error for a file at `path` that is not a Perdure store."""
    return StoreError(
        f"{path} is not a Perdure store, and was left unchanged. Give the path of a store, or of "
        "a file that does not exist yet."
    )

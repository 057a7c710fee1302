"""Writing events, with the rows that index their sources and their objects."""

import sqlite3
from collections.abc import Sequence

from perdure.core.event import Event, encode
from perdure.core.log import KeyTaken
from perdure.store.sqlite.erasure import require_sources
from perdure.store.sqlite.schema import LAST_SEQ

Db = sqlite3.Connection
Row = tuple[object, ...]

_COLUMNS = "at_ms, type, version, ignorable, key, control, content"
_INSERT = f"INSERT INTO events (place, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"


def as_rows(events: Sequence[Event], at_ms: int) -> list[Row]:
    return [(at_ms, e.type, e.version, int(e.ignorable), e.key(), *encode(e)) for e in events]


def insert(
    db: Db, log: str, place: int, events: Sequence[Event], rows: list[Row], at_ms: int
) -> int:
    """Put events after `place`, and return the log's new head."""
    number = place >> 32
    for event, row in zip(events, rows, strict=True):
        place += 1
        if event.sources:
            require_sources(db, (source for source in event.sources if source.log))
        try:
            db.execute(_INSERT, (place, *row))
        except sqlite3.IntegrityError:
            raise KeyTaken(event.key()) from None
        for source in event.sources:
            values = (source.log or log, source.first, source.last, place)
            db.execute("INSERT OR IGNORE INTO sources VALUES (?, ?, ?, ?)", values)
        for digest in event.objects():
            db.execute("INSERT OR IGNORE INTO object_refs VALUES (?, ?)", (digest, place))
            claim = (digest, number << 32)
            db.execute("DELETE FROM object_refs WHERE digest = ? AND place = ?", claim)
    db.execute(
        "UPDATE logs SET head = ?, updated_ms = max(updated_ms, ?) WHERE number = ?",
        (place & LAST_SEQ, at_ms, number),
    )
    return place & LAST_SEQ


def copy_prefix(db: Db, old: tuple[int, str], new: tuple[int, str], through: int) -> None:
    """Each log is given as its number and its id."""
    base = old[0] << 32
    values = {"old": old[1], "new": new[1], "shift": (new[0] << 32) - base, "number": new[0]}
    prefix = f"place BETWEEN {base + 1} AND {base + through}"
    for statement in (
        f"INSERT INTO events (place, erased, {_COLUMNS}) "
        f"SELECT place + :shift, erased, {_COLUMNS} FROM events WHERE {prefix}",
        "INSERT INTO sources SELECT :old, seq, seq, place + :shift FROM events "
        f"WHERE {prefix} AND content IS NOT NULL",
        "INSERT OR IGNORE INTO sources "
        "SELECT coalesce(nullif(json_extract(value, '$[2]'), ''), :new), "
        "json_extract(value, '$[0]'), json_extract(value, '$[1]'), place + :shift "
        f"FROM events, json_each(CAST(control AS TEXT), '$.sources') WHERE {prefix} AND NOT erased",
        f"INSERT INTO object_refs SELECT digest, place + :shift FROM object_refs WHERE {prefix}",
        f"UPDATE logs SET erased_at = (SELECT max(erased) FROM events WHERE {prefix}) "
        "WHERE number = :number",
    ):
        db.execute(statement, values)
